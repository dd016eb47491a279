"""The engine thread: a job in, snapshots out, and a stop event. Only it touches the model."""

import shutil
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import closing, suppress

from filelock import FileLock

from engine.errors import InputError, JobError, first_line
from engine.progress import Progress, Reporter
from engine.runs.catalog import runs_folder
from engine.runs.folder import Run
from engine.steps import Steps
from profiles.reading import ProfileError

PUBLISH_SECONDS = 0.5


class Interrupted(Exception):
    """The job was asked to stop."""


class Job(Reporter):
    """A job's reporter, and its hold on the run that it writes."""

    def __init__(self) -> None:
        super().__init__()
        self.run: Run | None = None
        self._lock: FileLock | None = None
        self._published = 0.0

    def own(self, run: Run) -> bool:
        """Becomes the run's only writer, unless another job is."""
        run.path.mkdir(parents=True, exist_ok=True)
        self._lock = run.try_lock()
        if self._lock:
            self.run = run
            run.stop_request.unlink(missing_ok=True)
            self.update(run=str(run.path), following=False)
            run.write_progress(self.snapshot)
        return self._lock is not None

    def between_steps(self) -> None:
        if self.run and time.monotonic() - self._published > PUBLISH_SECONDS:
            self._published = time.monotonic()
            self.run.write_progress(self.snapshot)
            if self.run.stop_request.exists():
                raise Interrupted

    def close(self, ending: dict[str, object]) -> None:
        """Lets go of the run before it reports the end, so that a next job can start at once."""
        last = self.snapshot.model_copy(update=ending | {"seconds_left": None})
        if self.run and self._lock:
            if self.run.exists():
                with suppress(OSError):  # the run then reads as interrupted, and resumes
                    self.run.write_progress(last)
            else:  # it never got past the checks, and holds no work
                shutil.rmtree(self.run.path, ignore_errors=True)
                last = last.model_copy(update={"run": None})
            self._lock.release()
        self.snapshot = last


class Worker:
    """Runs one job in the background. Reading `snapshot` never makes the job wait."""

    def __init__(self, steps: Callable[[Job], Steps[None]]) -> None:
        self._job = Job()
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._run, args=[steps], name="engine", daemon=True)
        self._thread.start()

    @property
    def snapshot(self) -> Progress:
        return self._job.snapshot

    def stop(self) -> None:
        """Asks the job to end after its current step. Finished blocks are on disk already."""
        self._stop.set()

    def wait(self, seconds: float | None = None) -> bool:
        """Whether the job has ended."""
        self._thread.join(seconds)
        return not self._thread.is_alive()

    def _run(self, steps: Callable[[Job], Steps[None]]) -> None:
        ending: dict[str, object] = {"state": "failed"}
        try:
            with closing(steps(self._job)) as running:
                for _ in running:
                    if self._stop.is_set():
                        raise Interrupted
                    self._job.between_steps()
            ending = {"state": "finished"}
        except Interrupted:
            ending = {"state": "interrupted"}
        except (InputError, ProfileError) as error:
            ending |= {"error": str(error), "bad_input": True}
        except Exception as error:
            ending |= {"error": self._explain(error)}
        finally:
            self._job.close(ending)

    def _explain(self, error: Exception) -> str:
        if isinstance(error, JobError):
            return str(error)
        if isinstance(error, OSError) and error.strerror:
            place = error.filename or (self._job.run and self._job.run.path)
            return f"{error.strerror}: {place}. Mend that, then run the same command again."
        message = f"{type(error).__name__}: {first_line(error)}"
        run = self._job.run
        log = run.log if run and run.exists() else runs_folder().parent / "log.txt"
        with suppress(OSError), log.open("a", encoding="utf-8", errors="replace") as file:
            file.write(f"{time.ctime()}\n{''.join(traceback.format_exception(error))}\n")
            message += f" (details in {log})"
        return message

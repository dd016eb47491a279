"""The engine thread: jobs in, snapshots out. Only it touches the model."""

import errno
import shutil
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import closing, suppress

from filelock import FileLock

from engine.errors import InputError, JobError, first_line
from engine.held import Held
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

    def __init__(self, held: Held) -> None:
        super().__init__()
        self.held = held
        self.run: Run | None = None
        self._lock: FileLock | None = None
        self._published = 0.0

    def own(self, run: Run) -> bool:
        """Becomes the run's only writer, unless another job is."""
        try:
            run.path.mkdir(parents=True, exist_ok=True)
            self._lock = run.try_lock()
            if self._lock:
                self.run = run
                run.stop_request.unlink(missing_ok=True)
                run.remove_drafts()
                run.write_progress(self.snapshot.model_copy(update={"following": False}))
                self.update(run=str(run.path), following=False)
        except OSError as error:
            if error.errno not in (errno.EACCES, errno.EROFS, errno.ENOTDIR):
                raise
            raise InputError(
                f"Cannot write to {run.path}: {error.strerror}. Set GLITCHPROBER_HOME to a folder "
                "that you may write to; a run can be copied into its `runs`."
            ) from error
        return self._lock is not None

    def require(self, run: Run) -> None:
        if not self.own(run):
            raise InputError(
                f"Another job is working on {run.name}. "
                f"Wait for it, or: glitchprober stop {run.name}"
            )

    def between_steps(self) -> None:
        if self.run and time.monotonic() - self._published > PUBLISH_SECONDS:
            self._published = time.monotonic()
            self.run.write_progress(self.snapshot)
            if self.run.stop_request.exists():
                raise Interrupted

    def start_over(self) -> None:
        """Ends one part of a job that works on several runs in turn."""
        notes = self.snapshot.notes
        self._let_go({"state": "finished"})
        self.snapshot, self.started = Progress(notes=notes), time.monotonic()

    def close(self, ending: dict[str, object]) -> None:
        """Lets go of the run before it reports the end, so that a next job can start at once."""
        self.snapshot = self._let_go(ending)

    def _let_go(self, ending: dict[str, object]) -> Progress:
        last = self.snapshot.model_copy(update=ending | {"seconds_left": None})
        if self.run and self._lock:
            if self.run.exists():
                with suppress(OSError):  # the run then reads as interrupted, and resumes
                    self.run.write_progress(last)
            else:  # it never got past the checks, and holds no work
                shutil.rmtree(self.run.path, ignore_errors=True)
                last = last.model_copy(update={"run": None})
        if self._lock:
            self._lock.release()
        self.run = self._lock = None
        return last


class Engine:
    """The thread, which lasts while there are jobs, and the model, which lasts beyond them.

    The newest job goes first, so a question from the console is answered between two forward
    passes of a scan.
    """

    def __init__(self) -> None:
        self.held = Held()
        self._workers: list[Worker] = []
        self._mutex = threading.Lock()

    def submit(self, steps: Callable[[Job], Steps[object]]) -> "Worker":
        worker = Worker(steps, Job(self.held))
        with self._mutex:
            if not self._workers:
                threading.Thread(target=self._run, name="engine", daemon=True).start()
            self._workers.append(worker)
        return worker

    def _run(self) -> None:
        while True:
            with self._mutex:
                stopping = (worker for worker in self._workers if worker.is_stopping)
                worker = next(stopping, self._workers[-1])
            if not worker.step():
                with self._mutex:
                    self._workers.remove(worker)
                    if not self._workers:
                        return


class Worker:
    """One job. Reading `snapshot` never makes it wait."""

    def __init__(self, steps: Callable[[Job], Steps[object]], job: Job) -> None:
        self._job, self._steps = job, self._drive(steps)
        self._ended = threading.Event()
        self.is_stopping = False

    @property
    def snapshot(self) -> Progress:
        return self._job.snapshot

    def stop(self) -> None:
        """Asks the job to end after its current step. Finished blocks are on disk already."""
        self.is_stopping = True

    def wait(self, seconds: float | None = None) -> bool:
        """Whether the job has ended."""
        return self._ended.wait(seconds)

    def step(self) -> bool:
        """In the engine thread: takes one step, and says whether there are more."""
        return next(self._steps, False) is None

    def _drive(self, steps: Callable[[Job], Steps[object]]) -> Steps[None]:
        ending: dict[str, object] = {"state": "failed"}
        try:
            with closing(steps(self._job)) as running:
                for _ in running:
                    self._job.between_steps()
                    yield
                    if self.is_stopping:
                        raise Interrupted
            ending = {"state": "finished"}
        except Interrupted:
            ending = {"state": "interrupted"}
        except (InputError, ProfileError) as error:
            ending |= {"error": str(error), "bad_input": True}
        except GeneratorExit:
            raise
        except BaseException as error:  # a panic in a Rust library is no Exception
            ending |= {"error": self._explain(error)}
        finally:
            self._job.close(ending)
            self._ended.set()

    def _explain(self, error: BaseException) -> str:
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

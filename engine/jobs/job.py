"""One piece of work: its progress, its lock on the run that it writes, and how it ends."""

import errno
import shutil
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import closing, suppress
from typing import TypeVar

from filelock import FileLock

from glitchprober.engine.errors import InputError, JobError, first_line
from glitchprober.engine.jobs.model_cache import ModelCache
from glitchprober.engine.jobs.progress import Progress, Reporter
from glitchprober.engine.runs.catalog import runs_folder
from glitchprober.engine.runs.folder import Run
from glitchprober.engine.steps import Steps
from glitchprober.profiles.reading import ProfileError

PUBLISH_SECONDS = 0.5

T = TypeVar("T")
Work = Callable[["Job"], Steps[object]]


def keep_value(work: Callable[["Job"], Steps[T]], values: list[T], job: "Job") -> Steps[None]:
    """Does the work, and appends what it returns."""
    values.append((yield from work(job)))


class Interrupted(Exception):
    """The job was asked to stop."""


class Job(Reporter):
    """Any thread may read `snapshot`, and call `stop` and `wait`."""

    def __init__(self, models: ModelCache) -> None:
        super().__init__()
        self.models = models
        self.is_stopping = False
        self.has_torchrun_helpers = False  # which a training script's other ranks are not
        self._ended = threading.Event()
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

    def stop(self) -> None:
        """Asks the job to end after its current step. Finished blocks are on disk already."""
        self.is_stopping = True

    def wait(self, seconds: float | None = None) -> bool:
        """Whether the job has ended."""
        return self._ended.wait(seconds)

    def execute(self, work: Work) -> Steps[None]:
        """Does the work a step at a time. How it ended is then in `snapshot`."""
        ending: dict[str, object] = {"state": "interrupted"}
        try:
            with closing(work(self)) as steps:
                for _ in steps:
                    self._publish()
                    yield
                    if self.is_stopping:
                        raise Interrupted
            ending = {"state": "finished"}
        except Interrupted:
            pass
        except (InputError, ProfileError) as error:
            ending = {"state": "failed", "error": str(error), "bad_input": True}
        except (GeneratorExit, KeyboardInterrupt):
            raise
        except BaseException as error:  # a panic in a Rust library is no Exception
            ending = {"state": "failed", "error": self._explain(error)}
        finally:
            # The run is released before the end is reported, so that a next job can start at once.
            self.snapshot = self._release_run(ending)
            self._ended.set()

    def _publish(self) -> None:
        if self.run and time.monotonic() - self._published > PUBLISH_SECONDS:
            self._published = time.monotonic()
            self.run.write_progress(self.snapshot)
            if self.run.stop_request.exists():
                raise Interrupted

    def start_over(self) -> None:
        """Ends one part of a job that works on several runs in turn."""
        notes = self.snapshot.notes
        self._release_run({"state": "finished"})
        self.snapshot, self.started = Progress(notes=notes), time.monotonic()

    def _release_run(self, ending: dict[str, object]) -> Progress:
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

    def _explain(self, error: BaseException) -> str:
        if isinstance(error, JobError):
            return str(error)
        if isinstance(error, OSError) and error.strerror:
            place = error.filename or (self.run and self.run.path)
            return f"{error.strerror}: {place}. Mend that, then run the same command again."
        message = f"{type(error).__name__}: {first_line(error)}"
        run = self.run
        log = run.log if run and run.exists() else runs_folder().parent / "log.txt"
        with suppress(OSError), log.open("a", encoding="utf-8", errors="replace") as file:
            file.write(f"{time.ctime()}\n{''.join(traceback.format_exception(error))}\n")
            message += f" (details in {log})"
        return message

"""The app's link to the engine: at most one job, and the run that is on screen."""

from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Literal

from glitchprober.engine.commands.ask import ask, look_closer, unload
from glitchprober.engine.commands.existing import watch
from glitchprober.engine.commands.fix import fix
from glitchprober.engine.commands.fix_request import FixRequest
from glitchprober.engine.commands.resume import take_up
from glitchprober.engine.jobs.job import Job, keep_value
from glitchprober.engine.jobs.progress import Progress
from glitchprober.engine.jobs.scheduler import Scheduler
from glitchprober.engine.records.console import Answer, Question
from glitchprober.engine.records.diagnosis import Likeness
from glitchprober.engine.runs.folder import Run
from glitchprober.engine.runs.results import Results
from glitchprober.engine.settings import (
    EXECUTION_SETTINGS,
    RESUME_SETTINGS,
    StudySettings,
    as_options,
)
from glitchprober.engine.study.commands import study
from glitchprober.gp_tui.token_index import TokenIndex
from glitchprober.gp_tui.view import View


@dataclass(frozen=True)
class Request:
    """A model to scan, or a run to resume or study."""

    target: str
    typed: dict[str, object] = field(default_factory=dict)
    fresh: bool = False
    command: Literal["open", "study"] = "open"

    def for_run(self, run: Run) -> "Request":
        """Resumes `run` in the way that this request would run."""
        kept = RESUME_SETTINGS if run.manifest.settings.server else EXECUTION_SETTINGS
        execution = {k: v for k, v in self.typed.items() if k in kept}
        return Request(str(run.path), execution)

    def arguments(self) -> list[str]:
        return [self.command, *as_options(self.typed), *["--fresh"] * self.fresh, "--", self.target]


class Session:
    def __init__(self) -> None:
        self.scheduler = Scheduler()
        self.job: Job | None = None
        self.request = Request("")
        self.run: Run | None = None
        self._results: Results | None = None
        self._index: TokenIndex | None = None
        self._question: Job | None = None
        self._reported: Job | None = None

    @property
    def is_working(self) -> bool:
        """Whether this process has a job that does more than watch another's."""
        return self.is_busy and self.job is not None and not self.job.snapshot.following

    @property
    def is_busy(self) -> bool:
        return self.job is not None and self.job.snapshot.state == "running"

    def start(self, request: Request) -> None:
        self.request, self.run = request, None
        self.job = self.scheduler.submit(
            partial(take_up, request.target, request.typed, request.fresh)
        )

    def open(self, run: Run) -> None:
        """Shows a run without loading its model, and live if some process is working on it."""
        self.request, self.run = Request(str(run.path)), run
        self.job = self.scheduler.submit(partial(watch, run)) if run.is_locked() else None

    def fix(self, run: Run, request: FixRequest) -> None:
        self.request = self.request.for_run(run)
        self.job = self.scheduler.submit(partial(fix, run, request, self.request.typed))

    def study(self, run: Run) -> None:
        execution = {k: v for k, v in self.request.for_run(run).typed.items() if k != "gpus"}
        self.request = Request(str(run.path), execution, command="study")
        self.job = self.scheduler.submit(partial(study, run, StudySettings(), execution))

    def ask(self, results: Results, question: Question, answers: list[Answer]) -> Job:
        """Beside the job, and in place of the question before."""
        if self._question:
            self._question.stop()
        execution = self.request.for_run(results.run).typed
        self._question = self.scheduler.submit(partial(ask, results, question, execution, answers))
        return self._question

    def look_closer(self, results: Results, token: int, found: list[Likeness]) -> Job:
        work = partial(look_closer, results, token, self.request.for_run(results.run).typed)
        return self.scheduler.submit(partial(keep_value, work, found))

    def has_model_of(self, results: Results) -> bool:
        cached = self.scheduler.models.cached
        return cached is not None and cached.source.revision == results.manifest.revision

    def unload(self) -> None:
        self.scheduler.submit(unload)

    def continuation(self) -> Request:
        return self.request.for_run(self.run) if self.run and self.run.exists() else self.request

    def successor(self) -> Request:
        """What a new process must do to carry this one's job on."""
        return replace(self.continuation(), command=self.request.command)

    def stop(self) -> None:
        """Ends this process's job, or its watching of another's."""
        if self.job:
            self.job.stop()

    def pause(self) -> None:
        """Ends the job on the open run, whichever process has it."""
        if self.is_working:
            self.stop()
        elif self.run:
            self.run.stop_request.touch()

    def forget(self) -> None:
        self.stop()
        self.job = self.run = None

    def take_ending(self) -> Progress | None:
        """How the job ended. Each ending is handed out once."""
        if not self.job or self.is_busy or self.job is self._reported:
            return None
        self._reported = self.job
        return self.job.snapshot

    def look(self) -> View:
        """Reads the disk, so the app calls it in a thread."""
        job, run = self.job, self.run
        progress = job.snapshot if job else None
        if progress and progress.run and not run and job is self.job:
            run = self.run = Run(Path(progress.run))
        results = self._results
        if not run or not run.exists():
            results = None
        elif results and results.run is run:
            results.refresh()
        else:
            results = Results(run)
            self._index = TokenIndex(results)
        self._results = results
        if results is None:
            return View(progress=progress) if progress else View()
        if progress is None or progress.state == "finished":
            state = "interrupted" if results.state == "running" else results.state
            progress = results.progress.model_copy(update={"state": state, "memory": 0})
        version = (id(results), id(job), progress.state, *results.version)
        return View(results, progress, version, self._index)

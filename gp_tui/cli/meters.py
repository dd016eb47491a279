"""Shows a job's progress on standard error: bars on a terminal, plain lines in a log."""

import time

from rich import progress as bars
from rich.console import Console
from rich.text import Text

from glitchprober.engine.escapes import printable
from glitchprober.engine.jobs.progress import Progress, Stage
from glitchprober.gp_tui.cli.output import say
from glitchprober.gp_tui.text import phrases

LOG_SECONDS = 10


class LogMeter:
    def __init__(self) -> None:
        self._notes = 0
        self._stage: Stage = "find"
        self._logged = time.monotonic()
        self._said: set[tuple[Stage, str]] = set()

    def show(self, progress: Progress) -> None:
        for note in progress.notes[self._notes :]:
            self.note(note)
        self._notes = len(progress.notes)
        self.draw(progress)

    def note(self, message: str) -> None:
        say(message)

    def draw(self, progress: Progress) -> None:
        is_due = progress.stage != self._stage or time.monotonic() - self._logged > LOG_SECONDS
        done, total = progress.stages.get(progress.stage, (0, 0))
        point = progress.stage, phrases.amount(progress.stage, done, total)
        if is_due and progress.state == "running" and point not in self._said:
            self._stage, self._logged = progress.stage, time.monotonic()
            self._said.add(point)
            say(phrases.activity(progress))

    def close(self) -> None:
        pass


class BarMeter(LogMeter):
    def __init__(self) -> None:
        super().__init__()
        self._tasks: dict[Stage, bars.TaskID] = {}
        self._bars = bars.Progress(
            bars.TextColumn("{task.description}"),
            bars.BarColumn(bar_width=18),
            bars.TextColumn("{task.fields[detail]}"),
            console=Console(stderr=True),
            auto_refresh=False,
            transient=True,
            redirect_stdout=False,
        )
        self._bars.start()

    def note(self, message: str) -> None:
        self._bars.console.print(Text(printable(message)))

    def draw(self, progress: Progress) -> None:
        for stage, (done, total) in ({progress.stage: (0, 0)} | progress.stages).items():
            if stage not in self._tasks:
                name = phrases.STAGE_NAMES[stage]
                self._tasks[stage] = self._bars.add_task(name, total=None, detail="")
            pace = phrases.pace(progress) if stage == progress.stage else ""
            detail = f"{phrases.amount(stage, done, total)}  {pace}"
            self._bars.update(
                self._tasks[stage], completed=done, total=total or None, detail=detail
            )
        for stage, task in self._tasks.items():
            is_over = stage != progress.stage and not progress.stages.get(stage, (0, 0))[1]
            self._bars.update(task, visible=not is_over)
        self._bars.refresh()

    def close(self) -> None:
        self._bars.stop()

import time

from textual.content import Content

from glitchprober.engine.escapes import printable
from glitchprober.engine.jobs.progress import Progress, gigabytes
from glitchprober.gp_tui.text import phrases
from glitchprober.gp_tui.view import View
from glitchprober.gp_tui.widgets.lines import Lines


class StatusLine(Lines):
    """On every pane: the model, and what is happening to it."""

    def show(self, view: View) -> None:
        progress, results = view.progress, view.results
        parts = []
        if view.is_running:
            parts = _job(progress)
        elif results:
            advice = "" if results.state == "finished" else " (p continues)"
            parts += [results.state + advice, phrases.tally(results.counts)]
        caveat = phrases.caveat(results.manifest) if results else ""
        name = view.model.rpartition("/")[2] if parts else "No run is open"
        rest = "".join(f" · {part}" for part in parts if part)
        self.set([Content.assemble((printable(name), "bold"), caveat, printable(rest))])


def _job(progress: Progress) -> list[str]:
    """Short enough for 80 columns."""
    done, total = progress.stages.get(progress.stage, (0, 0))
    saved, left = progress.checkpoint_time, progress.seconds_left
    return [
        phrases.STAGE_NAMES[progress.stage] + (f" {done / total:.0%}" if total > 1 else ""),
        "" if left is None else f"{phrases.duration(left)} left",
        gigabytes(progress.memory) if progress.memory else "",
        time.strftime("saved %H:%M", time.localtime(saved)) if saved else "",
        "watching" if progress.following else "",
    ]

import time

from textual.content import Content

from engine.escapes import printable
from gp_tui import phrases
from gp_tui.view import View
from gp_tui.widgets.lines import Lines


class StatusLine(Lines):
    """On every pane: the model, and what is happening to it."""

    def show(self, view: View) -> None:
        progress, results = view.progress, view.results
        parts = []
        if view.is_running:
            parts += [phrases.activity(progress), "watching" if progress.following else ""]
            parts.append(phrases.hardware(progress))
            if progress.checkpoint_time:
                parts.append(
                    time.strftime("saved %H:%M:%S", time.localtime(progress.checkpoint_time))
                )
        elif results:
            advice = "" if results.state == "finished" else " (p continues)"
            parts += [results.state + advice, phrases.tally(results.counts)]
        caveat = phrases.caveat(results.manifest) if results else ""
        name = view.model.rpartition("/")[2] if parts else "No run is open"
        rest = "".join(f" · {part}" for part in parts if part)
        self.set([Content.assemble((printable(name), "bold"), caveat, printable(rest))])

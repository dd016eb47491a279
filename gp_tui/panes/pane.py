from dataclasses import dataclass

from textual.containers import Vertical
from textual.message import Message

from glitchprober.gp_tui.view import View


class Pane(Vertical):
    """One tab of the app. Only the pane in front is kept up to date."""

    @dataclass
    class TryAsked(Message):
        entry: str  # for the console

    def __init__(self, id: str) -> None:
        super().__init__(id=id)
        self.view = View()
        self._drawn: tuple[object, ...] | None = None

    def show(self, view: View) -> None:
        self.view = view
        if view.version != self._drawn:
            self._drawn = view.version
            self.show_results()
        self.show_progress()

    def show_results(self) -> None:
        """Called when a block lands or another run is opened."""

    def show_progress(self) -> None:
        """Called twice a second while a job runs."""

    def take_focus(self) -> None:
        self.screen.set_focus(None)

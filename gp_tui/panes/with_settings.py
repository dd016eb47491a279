from typing import ClassVar

from pydantic import BaseModel
from textual import on
from textual.binding import Binding, BindingType
from textual.widgets import Button

from glitchprober.engine.settings import from_typed
from glitchprober.gp_tui.panes.pane import Pane
from glitchprober.gp_tui.settings_form import SettingsForm
from glitchprober.gp_tui.text import phrases
from glitchprober.gp_tui.widgets.lines import Lines


class PaneWithSettings(Pane):
    """Its `#settings` button opens the form, and its `#options` line shows the outcome."""

    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("s", "settings", "Settings", id="pane.settings"),
    ]
    KIND: ClassVar[type[BaseModel]]
    ALWAYS_SHOWN: ClassVar[set[str]] = set()

    def __init__(self, id: str, typed: dict[str, object] | None = None) -> None:
        super().__init__(id)
        self.typed = typed or {}

    def on_mount(self) -> None:
        self._set_options(self.typed)

    @on(Button.Pressed, "#settings")
    def action_settings(self) -> None:
        self.app.push_screen(SettingsForm(self.KIND, self.typed), self._set_options)

    def _set_options(self, typed: dict[str, object] | None) -> None:
        self.typed = self.typed if typed is None else typed
        shown = from_typed(self.KIND, self.typed).model_dump(include=self.ALWAYS_SHOWN) | self.typed
        self.query_one("#options", Lines).set([phrases.options(shown) or "default settings"])

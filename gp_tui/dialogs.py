"""Dialogs: a question or an error, and a page of text."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import ClassVar

from textual import on
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import HorizontalGroup, VerticalGroup, VerticalScroll
from textual.content import Content
from textual.screen import ModalScreen
from textual.widgets import Button, Input, Static

from glitchprober.engine.escapes import printable
from glitchprober.profiles.reading import typed_path

NO_RUN = "No run is open. Scan a model or open a run in pane 1."


class Dialog(ModalScreen[str]):
    """Answers with the key of the chosen button, or "cancel" on Escape."""

    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("escape", "dismiss('cancel')", "Close", id="dialog.close"),
        Binding("left", "app.focus_previous", "Previous", show=False, id="dialog.previous"),
        Binding("right", "app.focus_next", "Next", show=False, id="dialog.next"),
    ]

    def __init__(self, title: str, message: str, buttons: dict[str, str], classes: str = ""):
        super().__init__(classes=classes)
        self._heading, self.message, self._buttons = title, printable(message), buttons

    def compose(self) -> ComposeResult:
        with VerticalGroup(classes="dialog") as box:
            box.border_title = self._heading
            yield Static(self.message, markup=False)
            with HorizontalGroup(classes="buttons"):
                for key, label in self._buttons.items():
                    yield Button(label, name=key, compact=True)

    @on(Button.Pressed)
    def _answer(self, event: Button.Pressed) -> None:
        event.stop()
        self.dismiss(event.button.name)


class PathDialog(ModalScreen[Path | None]):
    """Asks for a name that nothing has yet."""

    AUTO_FOCUS = "Input"
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("escape", "dismiss", "Cancel", id="path.cancel")
    ]

    def __init__(self, title: str, about: str, suggested: Path) -> None:
        super().__init__()
        self._heading, self._about, self._suggested = title, about, suggested

    def compose(self) -> ComposeResult:
        with VerticalGroup(classes="dialog") as box:
            box.border_title, box.border_subtitle = self._heading, "Enter saves · Esc cancels"
            yield Static(self._about, markup=False)
            yield Input(str(self._suggested), id="path", compact=True)

    @on(Input.Submitted)
    def _answer(self, event: Input.Submitted) -> None:
        event.stop()
        path = typed_path(event.value.strip())
        if os.path.lexists(path):
            self.query_one(Static).update("That name is taken. Choose another.")
        else:
            self.dismiss(path)


def error_dialog(message: str, details: Sequence[str] = ()) -> Dialog:
    dialog = Dialog("Error", message, {"ok": "OK"}, classes="error")
    dialog.message = "\n\n".join([dialog.message, *map(printable, details)])
    return dialog


class Page(ModalScreen[None]):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("escape,enter,q,question_mark", "dismiss", "Close", id="page.close")
    ]

    def __init__(self, title: str, lines: list[Content]) -> None:
        super().__init__()
        self._heading, self._lines = title, lines

    def compose(self) -> ComposeResult:
        with VerticalScroll(classes="dialog page") as box:
            box.border_title, box.border_subtitle = self._heading, "↑↓ scroll · Esc closes"
            yield Static(Content("\n").join(self._lines))

"""The settings dialog, made from the same definition as the command line's options."""

from typing import ClassVar, Literal, get_args, get_origin

from pydantic import BaseModel
from textual import events, on
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import HorizontalGroup, VerticalGroup, VerticalScroll
from textual.screen import ModalScreen
from textual.widget import Widget
from textual.widgets import Button, Input, Label, Select

from glitchprober.engine.errors import InputError
from glitchprober.engine.settings import Settings, from_typed, option_name
from glitchprober.gp_tui.dialogs import error_dialog
from glitchprober.gp_tui.widgets.lines import Lines
from glitchprober.profiles.probe import load_probe
from glitchprober.profiles.reading import ProfileError


class SettingsForm(ModalScreen[dict[str, object] | None]):
    """Answers with the settings that differ from their defaults."""

    AUTO_FOCUS = "Input"
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("escape", "dismiss(None)", "Cancel", id="settings.cancel"),
    ]

    def __init__(self, kind: type[BaseModel], typed: dict[str, object]) -> None:
        super().__init__()
        self._kind, self._settings = kind, from_typed(kind, typed)

    def compose(self) -> ComposeResult:
        with VerticalGroup(classes="dialog") as box:
            box.border_title, box.border_subtitle = "Settings", "Tab moves · Enter saves"
            with VerticalScroll(id="fields", can_focus=False):
                for name, value in self._settings:
                    with HorizontalGroup():
                        yield Label(option_name(name))
                        yield _control(name, self._kind.model_fields[name].annotation, value)
            yield Lines("explanation")
            with HorizontalGroup(classes="buttons"):
                yield Button("Save", id="save", compact=True)
                yield Button("Cancel", id="cancel", compact=True)

    def on_descendant_focus(self, event: events.DescendantFocus) -> None:
        if field := self._kind.model_fields.get(event.widget.id or ""):
            self.query_one("#explanation", Lines).set([field.description or ""])

    @on(Button.Pressed, "#cancel")
    def _cancel(self) -> None:
        self.dismiss(None)

    @on(Input.Submitted)
    @on(Button.Pressed, "#save")
    def _save(self) -> None:
        values = {}
        for name in self._kind.model_fields:
            control = self.query_one(f"#{name}")
            assert isinstance(control, Input | Select)
            if str(control.value).strip():
                values[name] = str(control.value).strip()
        try:
            settings = from_typed(self._kind, values)
            if isinstance(settings, Settings):
                load_probe(settings.probe)
        except (InputError, ProfileError) as error:
            self.app.push_screen(error_dialog(str(error)))
        else:
            self.dismiss(settings.model_dump(exclude_defaults=True))


def _control(name: str, kind: object, value: object) -> Widget:
    if isinstance(value, bool):
        return Select(
            [("no", False), ("yes", True)], value=value, allow_blank=False, id=name, compact=True
        )
    if get_origin(kind) is Literal:
        choices = [(choice, choice) for choice in get_args(kind)]
        return Select(choices, value=value, allow_blank=False, id=name, compact=True)
    return Input("" if value is None else str(value), "default", id=name, compact=True)

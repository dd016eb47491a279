"""Command-line options, made from the one definition of the settings."""

import functools
import inspect
from collections.abc import Callable, Collection
from typing import Annotated, Any, Literal, get_args, get_origin

import typer

from engine.settings import Settings, option_name

Json = Annotated[bool, typer.Option("--json", help="Print the result as one JSON value.")]
Fresh = Annotated[bool, typer.Option("--fresh", help="Start a new run with the same settings.")]
RunArgument = Annotated[
    str, typer.Argument(metavar="RUN", help="A run's folder or name, or a model that was scanned.")
]

Command = Callable[..., None]


def with_settings(names: Collection[str] = tuple(Settings.model_fields)) -> Callable[..., Command]:
    """Adds an option for each setting. The command gets those that were typed, as `typed`."""

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def wrapper(**arguments: Any) -> None:
            values = {name: arguments.pop(name) for name in names}
            command(typed={k: v for k, v in values.items() if v not in (None, False)}, **arguments)

        own = [p for p in inspect.signature(command).parameters.values() if p.name != "typed"]
        added = [_parameter(name) for name in Settings.model_fields if name in names]
        wrapper.__signature__ = inspect.Signature([*own, *added])  # type: ignore[attr-defined]
        wrapper.__annotations__ = {p.name: p.annotation for p in (*own, *added)}
        return wrapper

    return decorate


def _parameter(name: str) -> inspect.Parameter:
    """Values stay text here, so that `Settings` words every complaint, in the app too."""
    field = Settings.model_fields[name]
    is_flag = field.annotation is bool
    kinds = get_args(field.annotation) or (field.annotation,)
    if get_origin(field.annotation) is Literal:
        metavar = "|".join(map(str, kinds))
    else:
        metavar = "N" if int in kinds or float in kinds else "TEXT"
    option = typer.Option(
        option_name(name),
        help=f"{field.description}" + (f" Default: {field.default}." if field.default else ""),
        metavar=None if is_flag else metavar,
    )
    return inspect.Parameter(
        name,
        inspect.Parameter.KEYWORD_ONLY,
        default=False if is_flag else None,
        annotation=Annotated[bool, option] if is_flag else Annotated[str | None, option],
    )

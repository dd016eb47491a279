"""Command-line options, made from the one definition of the settings."""

import functools
import inspect
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Annotated, Any, Literal, get_args, get_origin

import typer
from pydantic import BaseModel
from pydantic.fields import FieldInfo

from glitchprober.engine.settings import EXECUTION_SETTINGS, Format, TokenGroup, option_name

Json = Annotated[bool, typer.Option("--json", help="Print the result as one JSON value.")]
Fresh = Annotated[bool, typer.Option("--fresh", help="Start a new run with the same settings.")]
RunArgument = Annotated[
    str, typer.Argument(metavar="RUN", help="A run's folder or name, or a model that was scanned.")
]

Tokens = Annotated[
    TokenGroup,
    typer.Option(help="Which tokens count: those with a cause, or by their verdict."),
]
Allow = Annotated[
    list[str] | None,
    typer.Option(metavar="ID|TEXT", help="Accept a token that you mean to train. May be repeated."),
]
AllowPartial = Annotated[
    bool, typer.Option("--allow-partial", help="Use a run that leaves tokens unchecked.")
]
Fields = Annotated[
    list[str] | None,
    typer.Option("--field", metavar="NAME", help="Only this column or key. May be repeated."),
]
DataFormat = Annotated[
    Format | None, typer.Option("--format", help="Default: by each file's ending and content.")
]
ModelArgument = Annotated[
    str,
    typer.Argument(
        metavar="MODEL", help="A Hugging Face name, a folder, a GGUF file or an Ollama name."
    ),
]
ReportFile = Annotated[
    Path | None,
    typer.Option("--output", "-o", metavar="FILE", help="Also write a report: .html or .md."),
]
FigureFolder = Annotated[
    Path | None,
    typer.Option("--output", "-o", metavar="DIR", help="For the figures. Default: in the run."),
]

Command = Callable[..., None]

PAPER = "The paper's parameters"
PAPER_SETTINGS = {
    *("sample_rate", "components", "svm_c", "svm_degree", "key_layers", "features"),
    *("variant", "always_on", "threshold", "active_share", "calibration_share"),
    *("k1", "b1", "k2", "b2", "beta_min", "beta_max", "alpha_min", "alpha_max"),
}
GROUPS = dict.fromkeys(PAPER_SETTINGS, PAPER)
GROUPS |= dict.fromkeys([*EXECUTION_SETTINGS, "dtype", "block_size"], "Device and speed")


def with_settings(
    kind: type[BaseModel], only: Collection[str] | None = None, into: str = "typed"
) -> Callable[[Command], Command]:
    """Adds an option for each setting. The command gets those that were given, as `into`."""
    fields = {name: f for name, f in kind.model_fields.items() if only is None or name in only}

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def wrapper(**arguments: Any) -> None:
            values = {name: arguments.pop(name) for name in fields}
            given = {name: value for name, value in values.items() if value not in (None, False)}
            command(**{into: given}, **arguments)

        own = [p for p in inspect.signature(command).parameters.values() if p.name != into]
        added = [_parameter(name, field) for name, field in fields.items()]
        wrapper.__signature__ = inspect.Signature([*own, *added])  # type: ignore[attr-defined]
        wrapper.__annotations__ = {p.name: p.annotation for p in (*own, *added)}
        return wrapper

    return decorate


def _parameter(name: str, field: FieldInfo) -> inspect.Parameter:
    """Values stay text here, so that the settings word every complaint, in the app too."""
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
        rich_help_panel=GROUPS.get(name),
    )
    return inspect.Parameter(
        name,
        inspect.Parameter.KEYWORD_ONLY,
        default=False if is_flag else None,
        annotation=Annotated[bool, option] if is_flag else Annotated[str | None, option],
    )

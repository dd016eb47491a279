from functools import partial
from itertools import zip_longest
from typing import Annotated

import typer
from rich.cells import chop_cells, set_cell_size

from glitchprober.engine.commands.run_lookup import find_run
from glitchprober.engine.errors import InputError
from glitchprober.engine.escapes import printable, quoted
from glitchprober.engine.records.console import Answer, Question, Side
from glitchprober.engine.runs.results import Results
from glitchprober.engine.settings import EXECUTION_SETTINGS, MethodName, Settings
from glitchprober.gp_tui.cli.driving import complete
from glitchprober.gp_tui.cli.options import Json, RunArgument, with_settings
from glitchprober.gp_tui.cli.output import print_json
from glitchprober.gp_tui.text.console import DIFFERENCE, answer_lines, ending, split_at_difference

COLUMN = 38


@with_settings(Settings, EXECUTION_SETTINGS)
def try_token(
    run: RunArgument,
    typed: dict[str, object],
    text: Annotated[
        str | None, typer.Argument(metavar="[TEXT]", help="A token, or a whole sentence.")
    ] = None,
    token: Annotated[int | None, typer.Option("--id", metavar="N", help="A token's id.")] = None,
    method: Annotated[MethodName, typer.Option(help="The repair to apply.")] = "embedding",
    probe: Annotated[str | None, typer.Option(help="Default: the scan's probe.")] = None,
    prompt: Annotated[
        str | None, typer.Option(metavar="TEMPLATE", help="Your own prompt, with {token} in it.")
    ] = None,
    chat: Annotated[
        bool, typer.Option("--chat", help="Put --prompt in the chat template.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Show the original and the fixed reply side by side, repairing on the spot if need be."""
    from glitchprober.engine.commands.ask import ask

    if (text is None) == (token is None):
        raise InputError("Give either a text or --id.")
    if text is not None and text != text.encode(errors="replace").decode():
        raise InputError("The text is not valid UTF-8.")
    results = Results(find_run(run))
    question = Question(text=text, id=token, method=method, probe=probe, prompt=prompt, chat=chat)
    answers: list[Answer] = []
    complete(partial(ask, results, question, typed, answers))
    answer = answers[-1]
    if as_json:
        print_json(
            {"id": answer.ids[0] if len(answer.ids) == 1 else None} | answer.model_dump(mode="json")
        )
    else:
        typer.echo("\n".join([*answer_lines(answer, results), "", *_columns(answer, method)]))


def _columns(answer: Answer, method: str) -> list[str]:
    sides = {"original": answer.original, "fixed": answer.fixed}
    titles = [f"original, {answer.probe}" if answer.probe else "original", f"fixed, {method}"]
    headings = [[_outcome(t, side.passed)] for t, side in zip(titles, sides.values(), strict=True)]
    lines = _side_by_side(*headings) + _replies(answer.original, answer.fixed)
    for probe in answer.confirmation:
        lines += _side_by_side(*([_outcome(probe.name, getattr(probe, side))] for side in sides))
    for sentence in answer.sentences:
        replies = _replies(Side(reply=sentence.original), Side(reply=sentence.fixed))
        lines += ["", f"{quoted(sentence.text)} goes on:", *replies]
    return lines


def _outcome(title: str, passed: bool | None) -> str:
    return printable(title if passed is None else f"{title}: {'pass' if passed else 'FAIL'}")


def _replies(original: Side, fixed: Side) -> list[str]:
    columns = []
    for side, other in ((original, fixed), (fixed, original)):
        same, rest = split_at_difference(side.reply, other.reply)
        marked = same + DIFFERENCE + rest if rest else same
        columns.append(chop_cells(quoted(marked) + ending(side), COLUMN))
    return _side_by_side(*columns)


def _side_by_side(*columns: list[str]) -> list[str]:
    return [f"{set_cell_size(a, COLUMN)} | {b}" for a, b in zip_longest(*columns, fillvalue="")]

from functools import partial
from pathlib import Path

import typer

from glitchprober.engine.runs.folder import Run
from glitchprober.engine.runs.studies import read_evaluation
from glitchprober.engine.settings import EvaluationSettings, Settings, from_typed, make_settings
from glitchprober.gp_tui.cli.driving import complete
from glitchprober.gp_tui.cli.options import FigureFolder, Json, ModelArgument, with_settings
from glitchprober.gp_tui.cli.output import print_json, say
from glitchprober.gp_tui.text import phrases
from glitchprober.gp_tui.text.tables import evaluation_lines


@with_settings(Settings, Settings.model_fields.keys() - {"strategy"}, into="scan")
@with_settings(EvaluationSettings)
def evaluate(
    model: ModelArgument,
    typed: dict[str, object],
    scan: dict[str, object],
    folder: FigureFolder = None,
    as_json: Json = False,
) -> None:
    """Compute the paper's tables for a model. The same command again resumes."""
    from glitchprober.engine.study import commands

    settings = from_typed(EvaluationSettings, typed)
    run = Run(
        Path(complete(partial(commands.evaluate, model, make_settings(scan), settings)).run or "")
    )
    result = read_evaluation(run)
    assert result
    if as_json:
        control_rate = run.manifest.controls[0].rate
        print_json({"run": str(run.path), "control_rate": control_rate} | result.model_dump())
    else:
        title, *rest = evaluation_lines(result)
        typer.echo("\n".join([title + phrases.caveat(run.manifest), *rest]))
    from glitchprober.gp_tui import figures  # matplotlib takes a while to import

    for path in figures.save(figures.of_evaluation(result), folder or run.figures):
        say(f"Saved {path}")

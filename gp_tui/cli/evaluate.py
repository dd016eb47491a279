from functools import partial
from pathlib import Path

import typer

from engine.runs.folder import Run
from engine.runs.studies import read_evaluation
from engine.settings import EvaluationSettings, Settings, from_typed, make_settings
from gp_tui import phrases
from gp_tui.cli.driving import complete
from gp_tui.cli.options import FigureFolder, Json, ModelArgument, with_settings
from gp_tui.cli.output import print_json, say
from gp_tui.tables import evaluation_lines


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
    from engine.study import jobs

    settings = from_typed(EvaluationSettings, typed)
    run = Run(
        Path(complete(partial(jobs.evaluate, model, make_settings(scan), settings)).run or "")
    )
    result = read_evaluation(run)
    assert result
    if as_json:
        control_rate = run.manifest.controls[0].rate
        print_json({"run": str(run.path), "control_rate": control_rate} | result.model_dump())
    else:
        title, *rest = evaluation_lines(result)
        typer.echo("\n".join([title + phrases.caveat(run.manifest), *rest]))
    from gp_tui import figures  # matplotlib takes a while to import

    for path in figures.save(figures.of_evaluation(result), folder or run.figures):
        say(f"Saved {path}")

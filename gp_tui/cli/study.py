import shutil
from functools import partial
from typing import Annotated

import typer

from glitchprober.engine.commands.run_lookup import find_run
from glitchprober.engine.runs.studies import read_study
from glitchprober.engine.settings import EXECUTION_SETTINGS, Settings, StudySettings, from_typed
from glitchprober.gp_tui import plots
from glitchprober.gp_tui.cli.driving import complete
from glitchprober.gp_tui.cli.options import FigureFolder, Json, RunArgument, with_settings
from glitchprober.gp_tui.cli.output import print_json, say
from glitchprober.gp_tui.text import phrases
from glitchprober.profiles.model import save_profile


@with_settings(Settings, EXECUTION_SETTINGS - {"gpus"}, into="execution")
@with_settings(StudySettings)
def study(
    run: RunArgument,
    typed: dict[str, object],
    execution: dict[str, object],
    folder: FigureFolder = None,
    keep_layers: Annotated[
        bool, typer.Option("--save-profile", help="Use the suggested key layers in later scans.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Show how failed and normal tokens differ in each layer, and suggest key layers."""
    from glitchprober.engine.study import commands

    found = find_run(run)
    complete(partial(commands.study, found, from_typed(StudySettings, typed), execution))
    result = read_study(found)
    assert result
    if as_json:
        print_json(result.model_dump(mode="json"))
    else:
        for title, lines in plots.study_sections(
            result, shutil.get_terminal_size().columns
        ).items():
            typer.echo("\n".join([title, *map(str.rstrip, lines), ""]))
        typer.echo("\n".join(plots.study_findings(result)) + phrases.caveat(found.manifest))
    from glitchprober.gp_tui import figures  # matplotlib takes a while to import

    for path in figures.save(figures.of_study(result), folder or found.figures):
        say(f"Saved {path}")
    if keep_layers:
        say(phrases.profile_saved(save_profile(result.config, result.suggested_layers)))

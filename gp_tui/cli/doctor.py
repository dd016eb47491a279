from dataclasses import asdict
from functools import partial
from typing import Annotated

import typer

from glitchprober.engine.settings import DOCTOR_SETTINGS, Settings, make_settings
from glitchprober.gp_tui.cli.driving import value_of
from glitchprober.gp_tui.cli.options import (
    Allow,
    DataFormat,
    Fields,
    Json,
    ModelArgument,
    ReportFile,
    with_settings,
)
from glitchprober.gp_tui.cli.output import ExitCode, complain, print_json
from glitchprober.gp_tui.report import contents, require_report_name, save_report
from glitchprober.gp_tui.text.summary import doctor_lines


@with_settings(Settings, DOCTOR_SETTINGS)
def doctor(
    model: ModelArgument,
    typed: dict[str, object],
    files: Annotated[
        list[str] | None,
        typer.Argument(metavar="[FILE...]", help="The data that it will be trained on."),
    ] = None,
    allow: Allow = None,
    fields: Fields = None,
    format_: DataFormat = None,
    output: ReportFile = None,
    as_json: Json = False,
) -> None:
    """Check a model, and its training data, without a whole scan. Exits with 1 on an error."""
    from glitchprober.engine.commands import doctor as command
    from glitchprober.engine.data.reading import Data

    require_report_name(output)
    data = Data(files or [], fields or [], format_)
    report = value_of(partial(command.doctor, data, allow or [], make_settings(typed), name=model))
    if as_json:
        findings = [finding.model_dump() for finding in report.findings]
        print_json(asdict(report) | {"run": report.run and str(report.run), "findings": findings})
    else:
        typer.echo("\n".join(doctor_lines(report)))
    if output:
        save_report(contents.of_doctor(report), output)
    for problem in report.problems:
        complain(problem)
    if report.problems:
        raise typer.Exit(ExitCode.BAD_INPUT)
    raise typer.Exit(ExitCode.FOUND if report.errors else ExitCode.DONE)

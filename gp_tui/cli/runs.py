import typer

from glitchprober.engine.escapes import printable
from glitchprober.engine.runs import catalog
from glitchprober.gp_tui.cli.options import Json
from glitchprober.gp_tui.cli.output import print_json, say
from glitchprober.gp_tui.text import phrases


def runs(as_json: Json = False) -> None:
    """List the runs, newest first."""
    found, complaints = catalog.all_runs()
    overviews = [catalog.overview(run) for run in found]
    for complaint in complaints:
        say(complaint)
    if as_json:
        print_json(
            [
                {
                    "run": str(item.run.path),
                    "name": item.run.name,
                    "model": item.run.manifest.model,
                    "state": item.state,
                    "counts": item.counts,
                    "control_rate": item.run.manifest.controls[0].rate,
                }
                for item in overviews
            ]
        )
    elif not overviews:
        say(f"There are no runs in {catalog.runs_folder()}. Start one: glitchprober scan MODEL")
    else:
        for item in overviews:
            manifest = item.run.manifest
            typer.echo(printable(f"{item.run.name}  {item.state}  {phrases.origin(manifest)}"))
            typer.echo(f"    {phrases.tally(item.counts)}{phrases.caveat(manifest)}")

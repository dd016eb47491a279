from glitchprober.engine.commands.run_lookup import find_only_run
from glitchprober.engine.runs import catalog
from glitchprober.gp_tui.cli.options import RunArgument
from glitchprober.gp_tui.cli.output import say


def delete(run: RunArgument) -> None:
    """Delete a run's folder. The model is left alone."""
    found = find_only_run(run)
    catalog.delete_run(found)
    say(f"Deleted {found.name}.")

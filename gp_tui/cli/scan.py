from functools import partial

from glitchprober.engine.settings import Settings, make_settings
from glitchprober.gp_tui.cli.driving import drive
from glitchprober.gp_tui.cli.options import Fresh, Json, ModelArgument, with_settings


@with_settings(Settings)
def scan(
    model: ModelArgument,
    typed: dict[str, object],
    fresh: Fresh = False,
    as_json: Json = False,
) -> None:
    """Scan a model's vocabulary. The same command again resumes or follows that scan."""
    from glitchprober.engine.commands import scan as command

    drive(partial(command.scan, model, make_settings(typed), fresh), as_json)

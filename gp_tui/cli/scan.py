from functools import partial

from engine.settings import Settings, make_settings
from gp_tui.cli.driving import drive
from gp_tui.cli.options import Fresh, Json, ModelArgument, with_settings


@with_settings(Settings)
def scan(
    model: ModelArgument,
    typed: dict[str, object],
    fresh: Fresh = False,
    as_json: Json = False,
) -> None:
    """Scan a model's vocabulary. The same command again resumes or follows that scan."""
    from engine import jobs

    drive(partial(jobs.scan, model, make_settings(typed), fresh), as_json)

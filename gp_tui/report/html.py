"""The HTML report: one file that needs no network."""

import base64
import hashlib
from pathlib import Path
from typing import BinaryIO

import numpy as np
import orjson

from glitchprober.engine.runs.results import Results
from glitchprober.gp_tui.report import contents
from glitchprober.gp_tui.text import phrases
from glitchprober.gp_tui.text.summary import summary_lines

FOLDER = Path(__file__).parent
BINS, HIGHEST_INDICATOR = 30, 1.5
MOST_POINTS = 3000


def write_html(results: Results, file: BinaryIO) -> None:
    from jinja2 import Environment, StrictUndefined

    script = (FOLDER / "report.js").read_text("utf-8")
    data = {"tokens": contents.bad_tokens(results), "prompts": contents.prompts(results)}
    causes = {str(cause): count for cause, count in results.cause_counts.items()}
    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True)
    page = environment.from_string((FOLDER / "report.html").read_text("utf-8")).render(
        settings=contents.settings(results),
        summary=summary_lines(results),
        caveat=phrases.caveat(results.manifest),
        counts=results.counts | causes | {"undertrained": int(results.undertrained.sum())},
        meanings=contents.meanings(results),
        bars=_indicator_bars(results),
        points=_sample_points(results),
        scorecards=contents.scorecards(results),
        style=(FOLDER / "report.css").read_text("utf-8"),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        data=orjson.dumps(data).decode().replace("<", "\\u003c"),  # so that no tag can end it
    )
    file.write(page.encode())


def _indicator_bars(results: Results) -> list[tuple[float, int, int]]:
    """For each bin of the embedding indicator: its start, and the tokens tested and failed."""
    values = results.vocabulary.indicator.clip(0, HIGHEST_INDICATOR)
    (tested, edges), (failed, _) = (
        np.histogram(values[chosen], BINS, (0, HIGHEST_INDICATOR))
        for chosen in (results.tested, results.failed)
    )
    return list(zip(edges.tolist(), tested.tolist(), failed.tolist(), strict=False))


def _sample_points(results: Results) -> list[tuple[float, float, bool]]:
    """The sample on its first two components, from 0 to 1, with the failures last."""
    if not (training := results.training):
        return []
    step = -(-len(training.ids) // MOST_POINTS)
    plane, failed = training.plane[::step], results.failed[training.ids[::step]]
    plane = (plane - plane.min(0)) / np.ptp(plane, axis=0).clip(1e-9)
    return sorted(zip(*plane.T.tolist(), failed.tolist(), strict=True), key=lambda point: point[2])

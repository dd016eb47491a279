"""The HTML report: one file that needs no network."""

import base64
import hashlib
from pathlib import Path
from typing import BinaryIO

import numpy as np
import orjson

from glitchprober.engine.runs.results import Results
from glitchprober.gp_tui.report import contents

FOLDER = Path(__file__).parent
BINS, HIGHEST_INDICATOR = 30, 1.5
MOST_POINTS = 3000


def write_html(report: contents.Report, file: BinaryIO) -> None:
    from jinja2 import Environment, StrictUndefined

    script, results = (FOLDER / "report.js").read_text("utf-8"), report.results
    ids = [*(token for group in report.groups for token in group.ids), *report.fragile]
    tokens = contents.tokens(results, list(dict.fromkeys(ids))) if results else []
    prompts = contents.prompts(results) if results else []
    data = {"tokens": list(map(tuple, tokens)), "prompts": prompts}
    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True)
    environment.filters["pieces"] = contents.pieces
    page = environment.from_string((FOLDER / "report.html").read_text("utf-8")).render(
        report=report,
        texts={token.id: token.text for token in tokens},
        kinds=sorted({kind for t in tokens for kind in [t.verdict, *t.flags.split(", ")] if kind}),
        fragile=contents.FRAGILE,
        method=[contents.METHOD, *report.method],
        settings=contents.settings(results) if results else {},
        bars=_indicator_bars(results) if results and not results.manifest.settings.server else [],
        points=_sample_points(results) if results else [],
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

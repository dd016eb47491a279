"""Plots made of characters. Each series has a mark of its own, so that colour is never needed."""

import math

import numpy as np

from glitchprober.engine.records.vocabulary import Flags, Floats
from glitchprober.engine.runs.studies import Histogram, Study
from glitchprober.engine.settings import KIND_NAMES

LEGEND = "· passed  + both  x mostly failed"
EIGHTHS = " ▏▎▍▌▋▊▉"


def scatter(points: Floats, failed: Flags, width: int, height: int) -> list[str]:
    down, across = -points[:, 1], points[:, 0]
    every = np.histogram2d(down, across, (height, width))[0]
    failures = np.histogram2d(down, across, (height, width), weights=failed)[0]
    kinds = (every > 0).astype(int) + (failures > 0) + (2 * failures > every)
    return ["".join(" ·+x"[kind] for kind in row) for row in kinds]


def study_sections(study: Study, width: int) -> dict[str, list[str]]:
    """Lines under their titles."""
    sections = {"Wasserstein distance between failed and normal tokens": _distances(study, width)}
    if found := study.histogram:
        title = f"Attention weights in layer {found.layer}, head {found.head} (log scale)"
        sections[title] = _histogram(found, width)
    for kind, plane in study.planes.items():
        points = np.array(plane.failed + plane.normal, dtype=np.float32)
        lines = scatter(points, np.arange(len(points)) < len(plane.failed), min(width, 100), 12)
        sections[f"{KIND_NAMES[kind]} in layer {plane.layer}, first two components"] = [
            *lines,
            LEGEND,
        ]
    return sections


def study_findings(study: Study) -> list[str]:
    suggested, used = (f"{x[0]} to {x[-1]}" for x in (study.suggested_layers, study.key_layers))
    ratios = {
        KIND_NAMES[kind]: sum(by_layer.values()) / (sum(study.chance[kind].values()) or 1)
        for kind, by_layer in study.distances.items()
    }
    return [
        f"Suggested key layers: {suggested}. This run used {used}.",
        f"{study.tokens:,} failed and {study.tokens:,} normal tokens. Distance against chance:",
        ", ".join(f"{name} {ratio:.1f}×" for name, ratio in ratios.items()),
    ]


def _distances(study: Study, width: int) -> list[str]:
    column = min((width - 7) // len(study.distances), 48)
    lines = ["layer  " + "".join(f"{KIND_NAMES[kind]:<{column}}" for kind in study.distances)]
    for layer in sorted({layer for by_layer in study.distances.values() for layer in by_layer}):
        cells = (
            f"{by[layer]:<8.2g}{_bar(by[layer] / (max(by.values()) or 1), column - 9)} "
            if layer in by
            else " " * column
            for by in study.distances.values()
        )
        lines.append(
            f"{layer:>4}{'*' if layer in study.suggested_layers else ' '}  {''.join(cells)}"
        )
    return [*lines, "* suggested"]


def _histogram(histogram: Histogram, width: int) -> list[str]:
    column, step = min((width - 11) // 2, 48), 1 / len(histogram.failed)
    top = math.log1p(max(histogram.failed + histogram.normal))
    lines = [f"{'weight':<11}{'failed':<{column}}normal"]
    for number, counts in enumerate(zip(histogram.failed, histogram.normal, strict=True)):
        cells = (f"{count:>7,} {_bar(math.log1p(count) / top, column - 8)}" for count in counts)
        lines.append(f"{number * step:.2f}-{(number + 1) * step:.2f}  {''.join(cells)}")
    return lines


def _bar(share: float, width: int) -> str:
    whole, part = divmod(round(8 * share * width), 8)
    return ("█" * whole + EIGHTHS[part].strip()).ljust(width)

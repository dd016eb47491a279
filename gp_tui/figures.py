"""The paper's figures, as image files."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from glitchprober.engine.errors import InputError
from glitchprober.engine.runs.folder import replacing
from glitchprober.engine.runs.studies import Evaluation, Row, Study
from glitchprober.engine.settings import KIND_NAMES

FAILED, NORMAL = "#c2410c", "#2563eb"

Figures = Iterator[tuple[str, Figure]]


def save(figures: Figures, folder: Path) -> list[Path]:
    paths = []
    try:
        for name, figure in figures:
            folder.mkdir(parents=True, exist_ok=True)
            paths.append(folder / f"{name}.png")
            with replacing(paths[-1], durable=False) as file:
                figure.savefig(file, format="png", dpi=100)
    except OSError as error:
        raise InputError(f"Cannot write figures to {folder}: {error.strerror}.") from error
    return paths


def of_study(study: Study) -> Figures:
    figure = _figure(count := len(study.planes) + bool(study.histogram))
    panels = iter(figure.subplots(1, count, squeeze=False)[0])
    if found := study.histogram:
        axes, edges = next(panels), np.linspace(0, 1, len(found.failed) + 1)
        axes.stairs(found.normal, edges, color=NORMAL, fill=True, alpha=0.4, label="normal")
        axes.stairs(found.failed, edges, color=FAILED, linewidth=2, label="failed")
        axes.set(title=f"Attention, layer {found.layer}, head {found.head}", yscale="log")
        axes.set(xlabel="weight", ylabel="count")
        axes.legend()
    for kind, plane in study.planes.items():
        axes = next(panels)
        axes.scatter(*np.transpose(plane.normal), 9, NORMAL, alpha=0.5, label="normal")
        axes.scatter(*np.transpose(plane.failed), 12, FAILED, marker="x", alpha=0.6, label="failed")
        axes.set(title=f"{KIND_NAMES[kind]}, layer {plane.layer}")
        axes.set(xlabel="first component", ylabel="second component")
        axes.legend()
    yield "distributions", figure

    figure = _figure(count := len(study.distances))
    for kind, axes in zip(
        study.distances, figure.subplots(1, count, squeeze=False)[0], strict=True
    ):
        first, last = study.suggested_layers[0], study.suggested_layers[-1]
        axes.axvspan(first - 0.5, last + 0.5, color="0.92", label="suggested")
        axes.plot(*zip(*study.distances[kind].items(), strict=True), "o-", color=FAILED, ms=3,
                  label="failed against normal")  # fmt: skip
        axes.plot(*zip(*study.chance[kind].items(), strict=True), "--", color="0.4", label="chance")
        axes.set(title=KIND_NAMES[kind], xlabel="layer", ylabel="Wasserstein distance", ylim=0)
    figure.axes[0].legend()
    yield "distances", figure


def of_evaluation(evaluation: Evaluation) -> Figures:
    if rows := [row for row in evaluation.tables.get("detection", []) if row["recall"] is not None]:
        figure = _figure(2)
        axes = figure.subplots()
        for row, marker in zip(rows, "osD^v<*", strict=False):
            x, y, spread = _columns([row], "seconds", "recall", "recall_sd")
            axes.errorbar(x, y, spread, fmt=marker, label=row["strategy"])
        if sweep := evaluation.tables.get("sample_rate"):
            line = _columns(sweep, "estimated_seconds", "recall")
            axes.plot(*line, ".:", color="0.4", label="paper, γ from 0.1 to 0.7 (estimated)")
        axes.set(xlabel=f"seconds on {evaluation.device}", ylabel="recall", xlim=0, ylim=(0, 1.05))
        figure.legend(loc="outside right center")
        yield "recall-against-compute", figure
    if rows := evaluation.tables.get("features", []):
        sets = list(dict.fromkeys(str(row["features"]) for row in rows))
        svms = list(dict.fromkeys(f"C = {row['c']:g}\ndegree {row['degree']}" for row in rows))
        figure, scores = _figure(2), _column(rows, "f1").reshape(len(sets), len(svms))
        axes = figure.subplots()
        axes.imshow(scores, cmap="Blues", aspect="auto", alpha=0.6)
        for (y, x), score in np.ndenumerate(scores):
            axes.text(x, y, "–" if np.isnan(score) else f"{score:.3f}", ha="center", va="center")
        axes.set_xticks(range(len(svms)), svms)
        axes.set_yticks(range(len(sets)), sets)
        axes.set(title="F1 before validation")
        yield "features", figure


def _figure(panels: int) -> Figure:
    return Figure((3.9 * panels, 3.4), layout="constrained")


def _column(rows: list[Row], name: str) -> np.ndarray:
    return np.array([row[name] for row in rows], dtype=float)


def _columns(rows: list[Row], *names: str) -> list[np.ndarray]:
    return [_column(rows, name) for name in names]

"""An evaluation's tables as Markdown, padded so that they also read well in a terminal."""

from collections.abc import Callable

from glitchprober.engine.escapes import printable
from glitchprober.engine.runs.studies import Evaluation, Row

# For each table: its title, and each column's heading with the fields and formats that fill it.
QUALITY = {"precision": "precision:.1%", "recall": "recall:.1%", "F1": "f1:.3f"}
SWEEP = {"F1 before validation": "f1_before_validation:.3f"} | QUALITY
SWEEP |= {"seconds (estimate)": "estimated_seconds:.1f"}
LAYOUTS: dict[str, tuple[str, dict[str, str]]] = {
    "model": (
        "Table 1: the model",
        {
            name.replace("_", " "): f"{name}:,"
            for name in "parameters vocabulary layers intermediate_size heads tested failed".split()  # noqa: SIM905
        },
    ),
    "detection": (
        "Tables 2 and 3: detection, as mean ± standard deviation over seeds",
        {"strategy": "strategy:", "seconds": "seconds:.1f", "peak MB": "peak_memory:MB"}
        | {"tested": "tested:,", "seeds": "seeds:", "TP": "true_positive:,.0f"}
        | QUALITY,
    ),
    "exhaustive_tasks": (
        "The three tasks of the exhaustive search; an unfit one is not run",
        {"probe": "probe:", "common words passed": "control_rate:.0%", "failed": "failed:,"}
        | {"seconds": "seconds:.1f"},
    ),
    "parts": (
        "Table 4: without validation and without PCA",
        {"variant": "variant:"} | QUALITY | {"the sample's features, MB": "feature_bytes:MB"},
    ),
    "repair": (
        "Table 5: repair",
        {"method": "method:", "patched": "patched:,", "repair rate": "repair_rate:.1%"}
        | {"normal broken": "normal_broken:.1%", "loss ratio": "loss_ratio:.4f"}
        | {"nats after a patch": "after_patch_nats:+.3f"},
    ),
    "features": (
        "Table 6 and figure 6: features and SVM settings",
        {"features": "features:", "C": "c:g", "degree": "degree:", "F1 before validation": "f1:.3f"}
        | {"validation, seconds (estimate)": "estimated_validation_seconds:.1f"},
    ),
    "sample_rate": ("Table 7: the sample rate", {"γ": "sample_rate:g"} | SWEEP),
    "components": ("The number of components", {"P": "components:"} | SWEEP),
    "skills": ("Table 8: skills", {"task": "task:", "metric": "metric:"}),
}
# Fields whose names depend on the run: which are they, and their format.
MORE_COLUMNS: dict[str, tuple[Callable[[str], bool], str]] = {
    "repair": (lambda field: field.startswith("after "), ".1%"),
    "skills": (lambda field: field not in ("task", "metric"), ".3f"),
}


def evaluation_lines(evaluation: Evaluation) -> list[str]:
    lines = [printable(f"{evaluation.model}, probe {evaluation.probe}, on {evaluation.device}")]
    for name, (title, columns) in LAYOUTS.items():
        if rows := evaluation.tables.get(name):
            if name in MORE_COLUMNS:
                is_shown, form = MORE_COLUMNS[name]
                columns = columns | {f: f"{f}:{form}" for f in rows[0] if is_shown(f)}
            cells = [[_cell(row, column) for column in columns.values()] for row in rows]
            lines += ["", title, "", *markdown_table(list(map(printable, columns)), cells)]
    return lines


def markdown_table(headings: list[str], rows: list[list[str]]) -> list[str]:
    widths = [max(3, *map(len, column)) for column in zip(headings, *rows, strict=True)]
    lines = [headings, ["-" * width for width in widths], *rows]
    return [f"| {' | '.join(map(str.ljust, cells, widths))} |" for cells in lines]


def _cell(row: Row, column: str) -> str:
    field, _, form = column.rpartition(":")
    value, spread = row.get(field), row.get(f"{field}_sd")
    if value is None:
        return "–"
    if form == "MB":
        return f"{float(value) / 1e6:,.0f}"
    return printable(f"{value:{form}}" + (f" ± {spread:{form}}" if spread else ""))

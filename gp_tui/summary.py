"""What a run found, in words and as JSON."""

from dataclasses import asdict

from engine.escapes import printable, quoted
from engine.runs.metrics import Confusion
from engine.runs.results import Results
from gp_tui import phrases

WORST_SHOWN = 8


def findings(results: Results) -> list[str]:
    """The lines that matter most, the worst news first."""
    texts, undertrained = results.vocabulary.texts, results.undertrained
    aside = phrases.caveat(results.manifest)
    lines = []
    if broken := results.broken_template_ids:
        names = ", ".join(f"{quoted(texts[token])} (id {token})" for token in broken)
        lines.append(f"The chat template uses control tokens that look untrained: {names}")
    lines.append(f"{phrases.tally(results.counts)}{aside}")
    if undertrained.any():
        worst = results.worst_first()[: undertrained.sum()].tolist()
        # Readable ones make the better examples.
        shown = sorted(worst, key=lambda token: not texts[token].isprintable())[:WORST_SHOWN]
        examples = " ".join(quoted(texts[token]) for token in shown)
        lines.append(f"{len(worst):,} under-trained{aside}, such as {examples}")
    return lines


def summary_lines(results: Results) -> list[str]:
    manifest = results.manifest
    lines = [
        *findings(results),
        printable(
            f"{manifest.model}, probe {manifest.probe.name}, strategy "
            f"{manifest.settings.strategy}, {manifest.dtype}, {_forward(results)} path"
        ),
        printable(
            f"Control check, on common words: {', '.join(map(phrases.control, manifest.controls))}"
        ),
        *map(printable, manifest.notes),
    ]
    aside = phrases.caveat(results.manifest)
    if results.training and results.training.obstacle:
        lines.append(f"No classifier: {results.training.obstacle}.")
    for name in results.scores:
        held_out = results.held_out(name)
        if confusion := held_out or results.cross_validated(name):
            basis = "outside the sample" if held_out else "cross-validated"
            features = phrases.FEATURE_SET_NAMES[name]
            lines.append(f"SVM ({features}), {basis}: {phrases.quality(confusion)}{aside}")
    lines.append(f"Run {printable(results.run.name)} is {results.state}.")
    return lines


def summary_json(results: Results) -> dict[str, object]:
    manifest = results.manifest
    return {
        "run": str(results.run.path),
        "model": manifest.model,
        "state": results.state,
        "forward": _forward(results),
        "counts": results.counts,
        "undertrained": int(results.undertrained.sum()),
        "untrained_template_ids": results.broken_template_ids,
        "probe": manifest.probe.model_dump(),
        "confirmation": [probe.model_dump() for probe in manifest.confirmation],
        "control": [control.model_dump() | {"rate": control.rate} for control in manifest.controls],
        "classifier": {
            name: {
                "cross_validated": _metrics(results.cross_validated(name)),
                "held_out": _metrics(results.held_out(name)),
            }
            for name in results.scores
        },
        "no_classifier": results.training and results.training.obstacle,
        "notes": manifest.notes,
    }


def _forward(results: Results) -> str:
    return results.progress.forward or results.manifest.forward


def _metrics(confusion: Confusion | None) -> dict[str, object] | None:
    if confusion is None:
        return None
    shares = {"precision": confusion.precision, "recall": confusion.recall, "f1": confusion.f1}
    return asdict(confusion) | shares

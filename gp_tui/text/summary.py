"""What a run found, in words and as JSON."""

from collections.abc import Iterable
from dataclasses import asdict
from typing import TYPE_CHECKING

from glitchprober.engine.escapes import printable
from glitchprober.engine.records.diagnosis import Finding
from glitchprober.engine.runs.metrics import Confusion
from glitchprober.engine.runs.results import Results
from glitchprober.gp_tui.text import overview, phrases

if TYPE_CHECKING:
    from glitchprober.engine.commands.doctor import DoctorReport

OLD_FORMAT = (
    "This run is of format 1, where `glitch` means only that every probe failed, and the model as "
    "a whole was not checked. For causes and findings, scan with --fresh."
)


def finding_lines(findings: Iterable[Finding], with_advice: bool = True) -> list[str]:
    lines = []
    for finding in findings:
        lines.append(printable(f"{finding.severity} ({finding.kind}): {finding.message}"))
        if with_advice:
            lines.append(printable(f"  {finding.advice}"))
    return lines


def doctor_health(report: "DoctorReport") -> overview.Health:
    name = overview.short_name(report.model)
    if found := overview.trouble(report.model, report.findings):
        return found
    if report.problems:
        return overview.Health("unknown", f"The check of {name} is incomplete.")
    mood: overview.Mood = "warning" if report.findings else "sound"
    return overview.Health(mood, f"Nothing that was tested stands in the way of training {name}.")


def doctor_lines(report: "DoctorReport") -> list[str]:
    errors, warnings = len(report.errors), len(report.findings) - len(report.errors)
    return [
        doctor_health(report).sentence,
        *finding_lines(report.findings),
        f"Errors: {errors}. Warnings: {warnings}. Tokens tested: {report.tested:,}.",
        *map(printable, report.untested),
    ]


def headlines(results: Results, with_advice: bool = False) -> list[str]:
    """The lines that matter most, the worst news first."""
    tally = phrases.tally(results.counts) + phrases.caveat(results.manifest)
    lines = [
        overview.health(results).sentence,
        *finding_lines(results.findings, with_advice),
        tally,
    ]
    if not results.manifest.checkup:
        lines.append(OLD_FORMAT)
    return lines


def summary_lines(results: Results) -> list[str]:
    return [
        *headlines(results, with_advice=True),
        *map(printable, results.gaps),
        "",
        *method_lines(results),
        f"Run {printable(results.run.name)} is {results.state}.",
    ]


def method_lines(results: Results) -> list[str]:
    manifest = results.manifest
    how = (
        "on a server" if manifest.settings.server else f"{manifest.dtype}, {_forward(results)} path"
    )
    lines = [
        printable(
            f"{manifest.model}, probe {manifest.probe.name}, strategy "
            f"{manifest.settings.strategy}, {how}"
        ),
        printable(
            f"Control check, on common words: {', '.join(map(phrases.control, manifest.controls))}"
        ),
        *_stop_check(results),
        *(printable(note) for note in manifest.notes if note not in results.gaps),
    ]
    aside = phrases.caveat(results.manifest)
    if results.no_classifier:
        lines.append(printable(f"No classifier: {results.no_classifier}."))
    for name in results.scores:
        held_out = results.held_out(name)
        if confusion := held_out or results.cross_validated(name):
            basis = "outside the sample" if held_out else "cross-validated"
            features = phrases.FEATURE_SET_NAMES[name]
            lines.append(f"SVM ({features}), {basis}: {phrases.quality(confusion)}{aside}")
    return lines


def summary_json(results: Results) -> dict[str, object]:
    manifest = results.manifest
    return {
        "run": str(results.run.path),
        "model": manifest.model,
        "state": results.state,
        "forward": _forward(results),
        "findings": [finding.model_dump() for finding in results.findings],
        "counts": results.counts,
        "causes": results.cause_counts,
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
        "no_classifier": results.no_classifier,
        "notes": manifest.notes,
    }


def _stop_check(results: Results) -> list[str]:
    checkup = results.manifest.checkup
    if not checkup or not checkup.answers:
        return []
    ended = sum(answer.end_id is not None for answer in checkup.answers)
    if any(finding.kind == "never-stops" for finding in checkup.findings):
        return [f"Stop check: {ended} of {len(checkup.answers)} answers ended."]
    return ["Stop check: the model ends short answers."]


def _forward(results: Results) -> str:
    return results.progress.forward or results.manifest.forward


def _metrics(confusion: Confusion | None) -> dict[str, object] | None:
    if confusion is None:
        return None
    shares = {"precision": confusion.precision, "recall": confusion.recall, "f1": confusion.f1}
    return asdict(confusion) | shares

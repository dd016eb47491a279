"""Watches a model while it is trained: `doctor` before the first step, and a check at each save."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import nn

from glitchprober.engine.backends.local import LocalBackend
from glitchprober.engine.commands.doctor import DoctorReport, doctor
from glitchprober.engine.commands.in_memory import with_model
from glitchprober.engine.data.reading import Data
from glitchprober.engine.diagnose import stopping
from glitchprober.engine.diagnose.drift import find_drift
from glitchprober.engine.jobs.job import Job
from glitchprober.engine.model.borrowing import borrowed, transformers_model
from glitchprober.engine.model.embeddings import Embeddings
from glitchprober.engine.model.source import InMemory, Source
from glitchprober.engine.model.tokens import read_vocabulary
from glitchprober.engine.records import findings
from glitchprober.engine.records.allowing import allowed_ids
from glitchprober.engine.records.diagnosis import Finding
from glitchprober.engine.records.vocabulary import Vocabulary
from glitchprober.engine.settings import Settings
from glitchprober.engine.steps import Steps

MOST_TESTED = 64  # moved rows on each side, at a save


@dataclass(frozen=True)
class SaveCheck:
    findings: list[Finding]
    figures: dict[str, float]  # only those that were measured


class TrainingWatch:
    def __init__(self, given: InMemory, allow: Sequence[str]) -> None:
        self._given, self._allow = given, allow
        self._vocabulary: Vocabulary | None = None
        self._at_start: Embeddings | None = None  # if training can change them

    def before(self, examples: Iterable[Any] | None, job: Job) -> Steps[DoctorReport]:
        module = transformers_model(self._given)
        layers = module.get_input_embeddings(), module.get_output_embeddings()
        read, written = map(_trained_ids, layers)

        def examine(source: Source) -> Steps[DoctorReport]:
            model = yield from job.models.load(source, Settings(), job)
            self._vocabulary = vocabulary = read_vocabulary(model)
            if read or written:
                self._at_start = Embeddings.of(model)
            # A broken token is no fault if this training is to mend it.
            stops = {token for token, roles in vocabulary.roles.items() if "stop" in roles}
            mended = [t for t in read if t < len(vocabulary) and (t in written or t not in stops)]
            allow = [*self._allow, *map(str, mended)]
            return (yield from doctor(Data(records=examples), allow, Settings(), job, source))

        report = yield from with_model(self._given, Settings(), examine, job)
        report.findings = findings.in_order(map(_before_training, report.findings))
        return report

    def at_save(self, job: Job) -> Steps[SaveCheck]:
        found, figures = [], {}
        with borrowed(self._given, stock_kernels=False) as model:
            figures["non_finite_rows"] = float(len(model.non_finite_ids))
            backend = LocalBackend(model, job)
            answers = yield from stopping.ask_questions(backend, [])
            if answers:
                found += stopping.stop_findings(backend, answers)
                figures["stops"] = float(all(finding.kind != "never-stops" for finding in found))
            if self._at_start and self._vocabulary:
                vocabulary = self._vocabulary
                drift = yield from find_drift(model, vocabulary, self._at_start, job, MOST_TESTED)
                drift = drift.without(allowed_ids(self._allow, vocabulary))
                figures["drifted_rows"] = float(len(drift.rows))
                figures["moved_rows_not_tested"] = float(drift.untested)
                found += findings.about_drift(
                    drift, vocabulary, findings.Subject("CHECKPOINT"), "BASE"
                )
        return SaveCheck(found, figures)


def _trained_ids(layer: nn.Module) -> Sequence[int]:
    """The rows of an embedding layer that the optimizer can change."""
    for part in layer.modules():
        if hasattr(part, "trainable_tokens_delta"):  # PEFT's trainable_token_indices
            indices: Any = part.token_indices
            return [token for tokens in indices.values() for token in tokens]
    if any(weight.requires_grad for weight in layer.parameters()):
        return range(max(max(weight.shape) for weight in layer.parameters()))
    return []


def _before_training(finding: Finding) -> Finding:
    """A base model does not end its turns yet: that is what it is trained for."""
    if finding.kind == "never-stops":
        return finding.model_copy(update={"severity": "warning"})
    return finding

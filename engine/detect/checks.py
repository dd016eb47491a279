"""The checks before a scan. They depend on the model and the probe alone, so a run lends them."""

import hashlib
from dataclasses import dataclass
from importlib.metadata import version

from glitchprober.engine.diagnose.backend import Backend
from glitchprober.engine.diagnose.checkup import Examination, notes_on
from glitchprober.engine.diagnose.examiner import Examiner
from glitchprober.engine.jobs.progress import Reporter
from glitchprober.engine.model.source import Source
from glitchprober.engine.probes.control import ControlCheck, control_words
from glitchprober.engine.probes.prompts import compile_probe
from glitchprober.engine.probes.replies import Tester
from glitchprober.engine.records.diagnosis import Checkup
from glitchprober.engine.records.findings import Subject
from glitchprober.engine.runs.folder import Run
from glitchprober.engine.runs.manifest import Control
from glitchprober.engine.settings import Settings
from glitchprober.engine.steps import Steps
from glitchprober.profiles.probe import CONFIRMATION_PROBES, ProbeSpec, load_probe


@dataclass(frozen=True)
class Checks:
    decoders: list[Tester]  # the scan's probe, then those that confirm
    controls: list[Control]
    checkup: Checkup | None  # format 1 has none
    examiner: Examiner | None

    def notes(self, backend: Backend) -> list[str]:
        probes = [decoder.probe for decoder in self.decoders]
        return notes_on(self.checkup, backend, probes) if self.checkup else []


def checks_key(source: Source, dtype: str, settings: Settings, spec: ProbeSpec) -> str:
    """Runs with the same key have the same checks."""
    probes = [spec, *map(load_probe, CONFIRMATION_PROBES)]
    facts = version("glitchprober"), source, dtype, settings.skip_control, probes
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:16]


def stored_checks(run: Run, backend: Backend) -> Checks:
    manifest = run.manifest
    decoders = list(map(backend.decoder, manifest.probes))
    examiner = None
    if manifest.checkup and manifest.confirmation:
        words = control_words(backend.vocabulary)
        examiner = Examiner(backend, decoders[1:], words, manifest.checkup)
    return Checks(decoders, manifest.controls, manifest.checkup, examiner)


def make_checks(
    subject: Subject, backend: Backend, spec: ProbeSpec, settings: Settings, reporter: Reporter
) -> Steps[Checks]:
    examination = Examination(subject, backend, reporter)
    yield from examination.check_model(scan_anyway=settings.skip_control)

    def decoder_for(spec: ProbeSpec) -> Tester:
        suppressed = {"suppressed_ids": examination.hijackers}
        return backend.decoder(compile_probe(spec, backend.model).model_copy(update=suppressed))

    check = ControlCheck(backend.vocabulary, decoder_for, reporter)
    decoder = yield from check.main_probe(spec, required=not settings.skip_control)
    confirmation, examiner = [], None
    if examination.can_judge:
        confirmation = yield from check.confirmation_probes(spec)
    if confirmation:
        words = control_words(backend.vocabulary)
        examiner = yield from examination.check_tokens(confirmation, words)
    return Checks([decoder, *confirmation], check.controls, examination.checkup, examiner)

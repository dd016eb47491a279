"""Gets a scan going: loads the model, then plans a new run or takes up a stored one."""

import time
from functools import partial

from glitchprober.engine.backends.local import LocalBackend
from glitchprober.engine.detect.features import FeatureReader, available_features
from glitchprober.engine.detect.scan import Scan, Workers
from glitchprober.engine.detect.screening import Screening
from glitchprober.engine.detect.strategies import STRATEGIES, chosen_ids, plan_blocks
from glitchprober.engine.diagnose.backend import Backend
from glitchprober.engine.diagnose.checkup import Examination, warm_up
from glitchprober.engine.diagnose.examiner import Examiner
from glitchprober.engine.jobs.job import Job
from glitchprober.engine.model.hook_points import HookPoints
from glitchprober.engine.model.language_model import LanguageModel
from glitchprober.engine.model.source import Source
from glitchprober.engine.model.tokens import read_vocabulary
from glitchprober.engine.probes.control import ControlCheck, control_words
from glitchprober.engine.probes.prompts import compile_probe, encode_head
from glitchprober.engine.probes.replies import Tester
from glitchprober.engine.records.findings import Subject
from glitchprober.engine.runs.folder import Run
from glitchprober.engine.runs.manifest import Manifest
from glitchprober.engine.settings import KIND_NAMES, Settings, expand_ranges
from glitchprober.engine.steps import Steps, in_background
from glitchprober.profiles.model import default_key_layers
from glitchprober.profiles.probe import ProbeSpec, load_probe


def begin_scan(
    run: Run,
    source: Source,
    settings: Settings,
    spec: ProbeSpec,
    server: Backend | None,
    workers: Workers,
    job: Job,
) -> Steps[None]:
    layers: list[int] = []
    hook_points: list[str] = []
    notes: list[str] = []
    backend, points = server, None
    if backend is None:
        model = yield from job.models.load(source, workers.execution(settings), job)
        job.stage("checkup")
        yield
        layers = _key_layers(model, settings)
        points = _warm_up(model, layers, settings, job)
        hook_points, notes = _choose_features(points, layers, settings)
        backend = LocalBackend(model, job, settings.batch_size)
    job.stage("checkup")
    vocabulary, loaded = backend.vocabulary, backend.loaded
    ids = chosen_ids(settings, vocabulary)
    subject = Subject(None if source.is_in_memory else run.name, source.revision)
    examination = Examination(subject, backend, job)
    yield from examination.check_model(scan_anyway=settings.skip_control)

    def decoder_for(spec: ProbeSpec) -> Tester:
        suppressed = {"suppressed_ids": examination.hijackers}
        return backend.decoder(compile_probe(spec, backend.model).model_copy(update=suppressed))

    check = ControlCheck(vocabulary, decoder_for, job)
    decoder = yield from check.main_probe(spec, required=not settings.skip_control)
    confirmation, examiner = [], None
    if examination.can_judge:
        confirmation = yield from check.confirmation_probes(spec)
    if confirmation:
        examiner = yield from examination.check_tokens(confirmation, control_words(vocabulary))
    notes += examination.notes()

    size = settings.block_size or (yield from backend.block_size(decoder.probe))
    manifest = Manifest(
        created=time.time(),
        model=source.name,
        revision=source.revision,
        dtype=loaded.dtype if loaded else "unknown",
        forward=loaded.forward.path if loaded else "server",
        settings=settings,
        probe=decoder.probe,
        confirmation=[other.probe for other in confirmation],
        controls=check.controls,
        checkup=examination.checkup,
        key_layers=layers,
        hook_points=hook_points if len(ids) else [],
        notes=notes,
        rows=len(vocabulary),
        untestable=len(vocabulary.reasons),
        blocks=plan_blocks(settings, vocabulary, ids, size, classify=bool(hook_points)),
    )
    backend.model.tokenizer.save_pretrained(run.tokenizer_folder)
    run.create(manifest, vocabulary)
    for note in notes:
        job.note(note)
    yield from _scan(run, backend, decoder, confirmation, examiner, points, job).steps(workers)


def _warm_up(model: LanguageModel, layers: list[int], settings: Settings, job: Job) -> HookPoints:
    text_ids = encode_head(model, load_probe("copy").template)  # the longest built-in prompt
    reading = in_background(partial(read_vocabulary, model))  # while the device warms up
    try:
        reads_features = STRATEGIES[settings.strategy].feature_sets
        points = HookPoints(model.module, layers if reads_features else [])
        warm_up(model, text_ids, job)
    finally:
        reading.result()  # within this step, so that nothing else uses the tokenizer
    return points


def continue_scan(
    run: Run, settings: Settings, server: Backend | None, workers: Workers, job: Job
) -> Steps[None]:
    scan = yield from stored_scan(run, workers.execution(settings), True, job, server)
    yield from scan.steps(workers)


def stored_scan(
    run: Run, settings: Settings, with_features: bool, job: Job, server: Backend | None = None
) -> Steps[Scan]:
    """Takes from `settings` only how to run: all that decides a verdict is in the manifest."""
    manifest, backend, points = run.manifest, server, None
    if backend is None:
        model = yield from job.models.load_for_run(run, settings, job)
        backend = LocalBackend(model, job, settings.batch_size, run.vocabulary)
        if with_features and manifest.hook_points:
            points = HookPoints(model.module, manifest.key_layers)
    decoder, *confirmation = map(backend.decoder, manifest.probes)
    examiner = None
    if manifest.checkup and confirmation:
        words = control_words(run.vocabulary)
        examiner = Examiner(backend, confirmation, words, manifest.checkup)
    return _scan(run, backend, decoder, confirmation, examiner, points, job)


def _scan(
    run: Run,
    backend: Backend,
    decoder: Tester,
    confirmation: list[Tester],
    examiner: Examiner | None,
    points: HookPoints | None,
    job: Job,
) -> Scan:
    manifest, screening, model = run.manifest, None, backend.loaded
    job.update(forward=model.forward.path if model else manifest.forward)
    if model and points and manifest.hook_points:
        paper_only = STRATEGIES[manifest.settings.strategy].feature_sets == ("paper",)
        views = ["last"] if paper_only else ["last", "token"]
        reader = FeatureReader(points, manifest.hook_points, views, manifest.probe)
        screening = Screening(run, reader, model.device)
    return Scan(run, backend, decoder, confirmation, examiner, screening, job)


def _key_layers(model: LanguageModel, settings: Settings) -> list[int]:
    depth = model.config.num_hidden_layers
    if settings.key_layers:
        return expand_ranges(settings.key_layers, depth, "key_layers")
    return default_key_layers(model.config, depth)


def _choose_features(
    points: HookPoints, layers: list[int], settings: Settings
) -> tuple[list[str], list[str]]:
    """The hook points to read, and what to tell the user about those that do not exist."""
    if not STRATEGIES[settings.strategy].feature_sets:
        return [], []
    found = {k: available_features(points, layers, k) for k in settings.features.split(",")}
    names = [name for names in found.values() for name in names]
    missing = " or ".join(KIND_NAMES[kind] for kind in found if not found[kind])
    if not names:
        return [], [f"No classifier: no {missing} can be read here. Every token is tested."]
    lack = f"This architecture has no {missing}, so the SVM uses the paper's other features."
    return names, [lack] if missing else []

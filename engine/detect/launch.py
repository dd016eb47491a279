"""Gets a scan going: loads the model, then plans a new run or takes up a stored one."""

import time
from functools import partial

from glitchprober.engine.backends.local import LocalBackend
from glitchprober.engine.detect.checks import Checks, checks_key, make_checks, stored_checks
from glitchprober.engine.detect.feature_choice import Features, choose_features
from glitchprober.engine.detect.features import FeatureReader
from glitchprober.engine.detect.scan import Scan, Workers
from glitchprober.engine.detect.screening import Screening
from glitchprober.engine.detect.strategies import STRATEGIES, chosen_ids, plan_blocks
from glitchprober.engine.diagnose.backend import Backend
from glitchprober.engine.diagnose.checkup import warm_up
from glitchprober.engine.jobs.job import Job
from glitchprober.engine.model.hook_points import HookPoints
from glitchprober.engine.model.language_model import LanguageModel
from glitchprober.engine.model.source import Source
from glitchprober.engine.model.tokens import read_vocabulary
from glitchprober.engine.probes.prompts import encode_head
from glitchprober.engine.records.findings import Subject
from glitchprober.engine.records.vocabulary import Vocabulary
from glitchprober.engine.runs import catalog
from glitchprober.engine.runs.folder import Run
from glitchprober.engine.runs.manifest import Manifest
from glitchprober.engine.settings import Settings
from glitchprober.engine.steps import Steps, in_background
from glitchprober.profiles.probe import SLOT, ProbeSpec, load_probe


def begin_scan(
    run: Run,
    source: Source,
    settings: Settings,
    spec: ProbeSpec,
    server: Backend | None,
    workers: Workers,
    job: Job,
    fresh: bool,
) -> Steps[None]:
    backend, model, key, lender = server, None, None, None
    if backend is None:
        model = yield from job.models.load(source, workers.execution(settings), job)
        job.stage("checkup")
        yield
        key = checks_key(source, model.dtype, settings, spec)
        lender = None if fresh else catalog.run_with_checks(key, run)
        vocabulary = lender.vocabulary if lender else _warm_up(model, job)
        backend = LocalBackend(model, job, settings.batch_size, vocabulary)
    job.stage("checkup")
    vocabulary = backend.vocabulary
    ids = chosen_ids(settings, vocabulary)
    features = choose_features(model, settings, len(ids)) if model else Features()
    if lender:
        checks = stored_checks(lender, backend)
    else:
        subject = Subject(None if source.is_in_memory else run.name, source.revision)
        checks = yield from make_checks(subject, backend, spec, settings, job)

    probe, *confirmation = (decoder.probe for decoder in checks.decoders)
    size = settings.block_size or (yield from backend.block_size(probe))
    manifest = Manifest(
        created=time.time(),
        model=source.name,
        revision=source.revision,
        dtype=model.dtype if model else "unknown",
        forward=model.forward.path if model else "server",
        settings=settings,
        probe=probe,
        confirmation=confirmation,
        controls=checks.controls,
        checkup=checks.checkup,
        checks_key=key,
        key_layers=features.layers,
        hook_points=features.names,
        no_classifier=features.obstacle,
        notes=[*features.notes, *checks.notes(backend)],
        rows=len(vocabulary),
        untestable=len(vocabulary.reasons),
        blocks=plan_blocks(settings, vocabulary, ids, size, classify=bool(features.names)),
    )
    backend.model.tokenizer.save_pretrained(run.tokenizer_folder)
    run.create(manifest, vocabulary)
    for note in manifest.notes:
        job.note(note)
    yield from _scan(run, backend, checks, features.points, job).steps(workers)


def _warm_up(model: LanguageModel, job: Job) -> Vocabulary:
    head, _ = load_probe("copy").template.split(SLOT)  # the longest built-in prompt
    reading = in_background(partial(read_vocabulary, model))  # while the device warms up
    try:
        warm_up(model, encode_head(model, head), job)
    finally:
        vocabulary = reading.result()  # within this step, so that nothing else uses the tokenizer
    return vocabulary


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
    return _scan(run, backend, stored_checks(run, backend), points, job)


def _scan(run: Run, backend: Backend, checks: Checks, points: HookPoints | None, job: Job) -> Scan:
    manifest, model = run.manifest, backend.loaded
    decoder, *confirmation = checks.decoders
    screening = None
    if model:
        model.forward.check(manifest.probe.head_ids, manifest.probe.longest)
    job.update(forward=model.forward.path if model else manifest.forward)
    if model and points and manifest.hook_points:
        paper_only = STRATEGIES[manifest.settings.strategy].feature_sets == ("paper",)
        views = ["last"] if paper_only else ["last", "token"]
        reader = FeatureReader(points, manifest.hook_points, views, manifest.probe)
        screening = Screening(run, reader, model.device)
    return Scan(run, backend, decoder, confirmation, checks.examiner, screening, job)

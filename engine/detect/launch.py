"""Gets a scan going: loads the model, then plans a new run or takes up a stored one."""

import time

import torch

from engine.detect.control import ControlCheck
from engine.detect.features import KIND_NAMES, FeatureReader, available_features
from engine.detect.prompts import compile_probe
from engine.detect.scan import Scan
from engine.detect.screening import Screening
from engine.detect.strategies import STRATEGIES, block_size, chosen_ids, plan_blocks
from engine.model.decoding import Decoder
from engine.model.forward import PathName, choose_path
from engine.model.hardware import used_memory
from engine.model.hook_points import HookPoints
from engine.model.loading import LanguageModel, load_model
from engine.model.source import Source
from engine.model.tokens import read_vocabulary
from engine.probe import Probe
from engine.progress import Reporter
from engine.runs.folder import Run
from engine.runs.manifest import Manifest
from engine.settings import Settings, expand_ranges
from engine.steps import Steps
from engine.vocabulary import Vocabulary
from profiles.model import default_key_layers
from profiles.probe import ProbeSpec

CHECK_ROWS = 2


def begin_scan(
    run: Run, source: Source, settings: Settings, spec: ProbeSpec, reporter: Reporter
) -> Steps[None]:
    model = yield from _load(source, settings, reporter)
    vocabulary = read_vocabulary(model)
    ids = chosen_ids(settings, vocabulary)
    layers = _key_layers(model, settings)
    points = HookPoints(model.module, layers)
    hook_points, notes = _choose_features(points, layers, settings)

    decoders = _Decoders(model, vocabulary, settings, reporter)
    check = ControlCheck(vocabulary, lambda s: decoders.make(compile_probe(s, model)), reporter)
    decoder = yield from check.main_probe(spec, required=not settings.skip_control)
    confirmation = yield from check.confirmation_probes(spec)
    if not confirmation:
        notes.append("No confirmation probe fits this model, so failures stay fragile.")
    if beyond := vocabulary.beyond_matrix:
        notes.append(
            f"The tokenizer has {len(beyond)} ids beyond the embedding matrix "
            f"({beyond[0]} to {beyond[-1]}). The model cannot read them, so they are not run."
        )

    size = settings.block_size or block_size(
        decoder.probe, model.module.num_parameters(), model.device.type
    )
    manifest = Manifest(
        created=time.time(),
        model=source.name,
        revision=source.revision,
        dtype=model.dtype,
        forward=decoder.path,
        settings=settings,
        probe=decoder.probe,
        confirmation=[other.probe for other in confirmation],
        controls=check.controls,
        key_layers=layers,
        hook_points=hook_points if len(ids) else [],
        notes=notes,
        rows=len(vocabulary),
        untestable=len(vocabulary.reasons),
        blocks=plan_blocks(settings, vocabulary, ids, size, classify=bool(hook_points)),
    )
    model.tokenizer.save_pretrained(run.tokenizer_folder)
    run.create(manifest, vocabulary)
    for note in notes:
        reporter.note(note)
    yield from _scan(run, decoder, confirmation, points, reporter)


def continue_scan(run: Run, settings: Settings, reporter: Reporter) -> Steps[None]:
    """Takes from `settings` only how to run: all that decides a verdict is in the manifest."""
    manifest = run.manifest
    settings = settings.model_copy(update={"dtype": manifest.dtype})
    model = yield from _load(Source(manifest.model, manifest.revision), settings, reporter)
    decoders = _Decoders(model, run.vocabulary, settings, reporter)
    decoder, *confirmation = map(decoders.make, [manifest.probe, *manifest.confirmation])
    points = HookPoints(model.module, manifest.key_layers)
    yield from _scan(run, decoder, confirmation, points, reporter)


def _load(source: Source, settings: Settings, reporter: Reporter) -> Steps[LanguageModel]:
    model = yield from load_model(source, settings, reporter)
    reporter.stage("load", 1, 1)
    reporter.update(
        load_seconds=time.monotonic() - reporter.started, memory=used_memory(model.device)
    )
    reporter.stage("control")
    yield
    return model


def _scan(
    run: Run, decoder: Decoder, confirmation: list[Decoder], points: HookPoints, reporter: Reporter
) -> Steps[None]:
    manifest, screening = run.manifest, None
    reporter.update(forward=decoder.path)
    if manifest.hook_points:
        paper_only = STRATEGIES[manifest.settings.strategy].feature_sets == ("paper",)
        views = ["last"] if paper_only else ["last", "token"]
        reader = FeatureReader(points, manifest.hook_points, views, manifest.probe)
        screening = Screening(run, reader, decoder.model.device)
    yield from Scan(run, decoder, confirmation, screening, reporter).steps()


class _Decoders:
    """Makes a decoder for each probe, on a forward path that was checked at that probe's length."""

    def __init__(
        self, model: LanguageModel, vocabulary: Vocabulary, settings: Settings, reporter: Reporter
    ) -> None:
        self._note = reporter.note
        self._model, self._vocabulary, self._settings = model, vocabulary, settings
        self._path: PathName = "copied-cache"
        self._checked_length = 0

    def make(self, probe: Probe) -> Decoder:
        if probe.longest > self._checked_length:
            # Tokens of the head stand in for the token and the reply: they are surely runnable.
            filler = torch.tensor(probe.head_ids, device=self._model.device)
            length = max(2, probe.longest - len(probe.head_ids))
            rest = filler[torch.arange(CHECK_ROWS * length) % len(filler)].view(CHECK_ROWS, length)
            self._path = choose_path(self._model.module, probe.head_ids, rest)
            self._checked_length = probe.longest
        texts = self._vocabulary.texts
        return Decoder(self._model, texts, probe, self._path, self._settings.batch_size, self._note)


def _key_layers(model: LanguageModel, settings: Settings) -> list[int]:
    depth = model.config.num_hidden_layers
    if settings.key_layers:
        return expand_ranges(settings.key_layers, depth, "key_layers")
    return default_key_layers(model.config.to_dict(), depth)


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
    lack = f"This architecture has no {missing} in the key layers; the SVM uses the other features."
    return names, [lack] if missing else []

"""Which features a new scan reads, if any."""

from dataclasses import dataclass, field

from glitchprober.engine.detect.features import available_features
from glitchprober.engine.detect.strategies import STRATEGIES, sample_obstacle, sample_size
from glitchprober.engine.model.hook_points import HookPoints
from glitchprober.engine.model.language_model import LanguageModel
from glitchprober.engine.settings import KIND_NAMES, Settings, expand_ranges
from glitchprober.profiles.model import default_key_layers


@dataclass(frozen=True)
class Features:
    layers: list[int] = field(default_factory=list)
    points: HookPoints | None = None
    names: list[str] = field(default_factory=list)  # of the hook points to read
    obstacle: str | None = None  # why a strategy that has a classifier gets none
    notes: list[str] = field(default_factory=list)


def choose_features(model: LanguageModel, settings: Settings, tokens: int) -> Features:
    depth = model.config.num_hidden_layers
    layers = default_key_layers(model.config, depth)
    if settings.key_layers:
        layers = expand_ranges(settings.key_layers, depth, "key_layers")
    if not STRATEGIES[settings.strategy].feature_sets or not tokens:
        return Features(layers)
    # Said here, since TransformerLens takes seconds to import.
    if obstacle := sample_obstacle(sample_size(tokens, settings), settings.components):
        return Features(layers, obstacle=obstacle)
    points = HookPoints(model.module, layers)
    found = {k: available_features(points, layers, k) for k in settings.features.split(",")}
    names = [name for names in found.values() for name in names]
    missing = " or ".join(KIND_NAMES[kind] for kind in found if not found[kind])
    if not names:
        return Features(layers, obstacle=f"no {missing} can be read here")
    lack = f"This architecture has no {missing}, so the SVM uses the paper's other features."
    return Features(layers, points, names, notes=[lack] if missing else [])

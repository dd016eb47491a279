"""Table 3: what each strategy finds of the exhaustive result, over several seeds."""

import numpy as np

from glitchprober.engine.detect.baselines.hunter import hunt
from glitchprober.engine.detect.strategies import random_half
from glitchprober.engine.model.language_model import LanguageModel
from glitchprober.engine.records.vocabulary import Flags, Ids
from glitchprober.engine.runs.metrics import Confusion
from glitchprober.engine.runs.results import Results
from glitchprober.engine.runs.studies import Row
from glitchprober.engine.steps import Steps
from glitchprober.engine.study.ablations import figures

RANDOM_DRAWS = 100


def against(truth: Results, flagged: Flags) -> Confusion:
    return Confusion.of(flagged[truth.tested], truth.failed[truth.tested])


def random_draws(truth: Results, first_seed: int) -> list[Confusion]:
    """As in the paper, it calls its candidates glitch tokens without testing them."""
    ids, found = np.flatnonzero(truth.tested), []
    for seed in range(first_seed, first_seed + RANDOM_DRAWS):
        flagged = np.zeros_like(truth.failed)
        flagged[random_half(truth.vocabulary, ids, seed)] = True
        found.append(against(truth, flagged))
    return found


def replayed_hunt(model: LanguageModel, truth: Results, seed: int) -> Steps[Confusion]:
    """With the stored labels in place of tests."""
    flagged, failures = np.zeros_like(truth.failed), truth.failed

    def failed(ids: Ids) -> Steps[Flags]:
        flagged[ids] = failures[ids]
        yield
        return failures[ids]

    yield from hunt(model.embeddings, np.flatnonzero(truth.tested), seed, failed)
    return against(truth, flagged)


def without_sample(confusion: Confusion, sample_failures: int) -> Confusion:
    """As the authors' code counts: the failures that it met in the sample are not in its result."""
    found, missed = confusion.true_positive - sample_failures, confusion.false_negative
    return Confusion(found, confusion.false_positive, missed + sample_failures, 0)


def summarise(confusions: list[Confusion]) -> Row:
    """Each figure's mean, and its standard deviation where there are several seeds."""
    row: Row = {"seeds": len(confusions)}
    for name in figures(None):
        values = [float(v) for c in confusions if (v := figures(c)[name]) is not None]
        row[name] = float(np.mean(values)) if values else None
        row[f"{name}_sd"] = float(np.std(values, ddof=1)) if values[1:] else None
    return row

"""A strategy chooses which tokens to test, and in what order. The scan does the rest."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from glitchprober.engine.detect.baselines import hunter
from glitchprober.engine.records.vocabulary import Flags, Ids, Vocabulary
from glitchprober.engine.runs.manifest import Block, BlockStage
from glitchprober.engine.settings import Settings, StrategyName, expand_ranges
from glitchprober.engine.steps import Steps

MOST_SAMPLED = 5120  # the time to fit an SVM grows with the square of this

# (embeddings, ids, seed, a function that tests some ids and says which failed)
Search = Callable[[Tensor, Ids, int, Callable[[Ids], Steps[Flags]]], Steps[None]]


@dataclass(frozen=True)
class Strategy:
    suspects_first: bool = False  # begin with the tokens whose embeddings look worst
    feature_sets: tuple[str, ...] = ()  # an SVM is fitted on each; the first gives the score
    flagged_only: bool = False  # outside the sample, test only what that SVM flags
    candidates: Callable[[Vocabulary, Ids, int], Ids] = lambda vocabulary, ids, seed: ids
    most_sampled: int | None = None  # at the default sample rate
    search: Search | None = None  # chooses each round's tokens by the verdicts so far

    @property
    def needs_weights(self) -> bool:
        return bool(self.flagged_only or self.search or self.candidates is least_trained)


def random_half(vocabulary: Vocabulary, ids: Ids, seed: int) -> Ids:
    """The paper's rule-based baseline: half of the tokens, less the commonest English words."""
    from sklearn.feature_extraction.text import ENGLISH_STOP_WORDS  # slow to import

    half = np.sort(np.random.default_rng(seed).permutation(ids)[: len(ids) // 2])
    return half[[vocabulary.texts[t].strip().lower() not in ENGLISH_STOP_WORDS for t in half]]


def least_trained(vocabulary: Vocabulary, ids: Ids, seed: int) -> Ids:
    """Magikarp's candidates."""
    return np.sort(_worst_first(vocabulary, ids)[: math.ceil(MAGIKARP_SHARE * len(ids))])


STRATEGIES: dict[StrategyName, Strategy] = {
    "full": Strategy(
        suspects_first=True,
        feature_sets=("extended", "no-logprob", "paper"),
        most_sampled=MOST_SAMPLED,
    ),
    "paper": Strategy(feature_sets=("paper",), flagged_only=True),
    "exhaustive": Strategy(),
    "random": Strategy(candidates=random_half),
    "hunter": Strategy(search=hunter.hunt),
    "magikarp": Strategy(candidates=least_trained),
}

SUSPECTS = 64
MAGIKARP_SHARE = 0.02
PCA_ROWS = 512


def chosen_ids(settings: Settings, vocabulary: Vocabulary) -> Ids:
    """The testable tokens that the scan covers."""
    ids = np.flatnonzero(vocabulary.testable())
    if settings.ids is None:
        return ids
    return np.intersect1d(ids, expand_ranges(settings.ids, len(vocabulary), "ids"))


def plan_blocks(
    settings: Settings, vocabulary: Vocabulary, ids: Ids, size: int, classify: bool
) -> list[Block]:
    """The sample and the rest cover every token once. Suspects come up again there, for their
    features alone, so that the sample stays uniform and needs no PCA ahead of the first results."""

    def cut(stage: BlockStage, part: Ids, fits_pca: bool = False) -> list[Block]:
        pieces = np.array_split(part, -(-len(part) // size)) if len(part) else []
        return [Block(stage=stage, ids=sorted(p.tolist()), fits_pca=fits_pca) for p in pieces]

    strategy = STRATEGIES[settings.strategy]
    if strategy.search:  # room for all tokens, and a short block in each round
        return [Block(stage="hunt", ids=[])] * (len(ids) // size + hunter.ROUNDS + 2)
    ids = strategy.candidates(vocabulary, ids, settings.seed)
    blocks = []
    if strategy.suspects_first and not settings.server:
        blocks += cut("suspects", _worst_first(vocabulary, ids)[:SUSPECTS])
    sample, rest, for_pca = draw_sample(ids, settings, classify)
    blocks += cut("sample", sample[:for_pca], fits_pca=True) + cut("sample", sample[for_pca:])
    return blocks + cut("screen", rest)


def draw_sample(ids: Ids, settings: Settings, classify: bool = True) -> tuple[Ids, Ids, int]:
    """The sample, the rest, and how many at the start of the sample the PCA is fitted on."""
    # Shuffled, so that every block takes about as long and the time left is a fair guess.
    shuffled = np.random.default_rng(settings.seed).permutation(ids)
    sampled = sample_size(len(ids), settings) if classify else 0
    for_pca = min(sampled, max(PCA_ROWS, 2 * settings.components))
    return shuffled[:sampled], shuffled[sampled:], for_pca


def sample_size(tokens: int, settings: Settings) -> int:
    sampled = max(1, round(settings.sample_rate * tokens))
    most_sampled = STRATEGIES[settings.strategy].most_sampled
    if most_sampled and settings.sample_rate == Settings().sample_rate:
        return min(sampled, most_sampled)
    return sampled


def _worst_first(vocabulary: Vocabulary, ids: Ids) -> Ids:
    return ids[np.argsort(vocabulary.indicator[ids], kind="stable")]


def sample_obstacle(sampled: int, components: int) -> str | None:
    """Why a sample of this size can fit no SVM, whatever its labels."""
    if sampled <= components:
        return f"the sample of {sampled} is too small for {components} PCA components"
    return None

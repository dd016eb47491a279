"""A strategy chooses which tokens to test, and in what order. The scan does the rest."""

from dataclasses import dataclass

import numpy as np

from engine.probe import Probe
from engine.runs.manifest import Block, BlockStage
from engine.settings import Settings, StrategyName, expand_ranges
from engine.vocabulary import Ids, Vocabulary


@dataclass(frozen=True)
class Strategy:
    suspects_first: bool  # begin with the tokens whose embeddings look worst
    feature_sets: tuple[str, ...]  # an SVM is fitted on each; the first gives the score
    flagged_only: bool  # outside the sample, test only what that SVM flags


STRATEGIES: dict[StrategyName, Strategy] = {
    "full": Strategy(True, ("extended", "no-logprob", "paper"), flagged_only=False),
    "paper": Strategy(False, ("paper",), flagged_only=True),
    "exhaustive": Strategy(False, (), flagged_only=False),
}

SUSPECTS = 64
PCA_ROWS = 512
# Arithmetic in a block: some seconds on a slow device of each kind.
BLOCK_FLOPS = {"cpu": 3e12, "mps": 1e13, "cuda": 3e14}
MAX_BLOCK = 8192


def block_size(probe: Probe, parameters: int, device_type: str) -> int:
    # A probe that can fail only at the end of its reply also generates, and confirms, much more.
    later_positions = 1.5 if probe.match == "starts" else probe.max_new_tokens
    flops = 2 * parameters * (probe.positions + later_positions)
    return int(np.clip(BLOCK_FLOPS[device_type] // flops, 8, MAX_BLOCK))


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

    blocks = []
    if STRATEGIES[settings.strategy].suspects_first:
        worst = ids[np.argsort(vocabulary.indicator[ids], kind="stable")]
        blocks += cut("suspects", worst[:SUSPECTS])
    # Shuffled, so that every block takes about as long and the time left is a fair guess.
    shuffled = np.random.default_rng(settings.seed).permutation(ids)
    sampled = max(1, round(settings.sample_rate * len(ids))) if classify else 0
    for_pca = min(sampled, max(PCA_ROWS, 2 * settings.components))
    blocks += cut("sample", shuffled[:for_pca], fits_pca=True)
    blocks += cut("sample", shuffled[for_pca:sampled])
    return blocks + cut("screen", shuffled[sampled:])

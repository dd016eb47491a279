"""Prints the quality figures of finished whole-vocabulary scans.

    .venv/bin/pip install wordfreq
    .venv/bin/python -m benchmarks.scan_quality RUN...

Common words are the tokens that spell, in any case and with or without a leading space, one of
the 3,000 most frequent English words in wordfreq. The product's own control words play no part.
"""

import string
import sys

import numpy as np
from wordfreq import top_n_list

from engine.runs.catalog import find_run
from engine.runs.results import Results
from engine.vocabulary import Verdict
from gp_tui import phrases


def report(results):
    words = {word for word in top_n_list("en", 3000) if word.isalpha()}
    texts = [text.strip() for text in results.vocabulary.texts]
    common = np.array([text.lower() in words for text in texts]) & results.tested
    marks = np.array([0 < len(t) <= 2 and set(t) <= set(string.punctuation) for t in texts])
    glitch = results.verdicts == Verdict.glitch
    undertrained = glitch & results.undertrained
    print(f"{results.manifest.model}: {phrases.tally(results.counts)}")
    print(f"  glitch and undertrained: {undertrained.sum()}")
    print(f"  common words that are glitch: {(glitch & common).sum()} of {common.sum():,}")
    suspect = [texts[i] for i in np.flatnonzero(undertrained & (common | marks))]
    print(f"  common words or punctuation that are undertrained: {suspect}")
    for name in results.scores:
        print(f"  SVM, {name}: {phrases.quality(results.held_out(name))}")


if __name__ == "__main__":
    for run in sys.argv[1:]:
        report(Results(find_run(run)))

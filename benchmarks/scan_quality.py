"""Prints the quality figures of finished whole-vocabulary scans.

    .venv/bin/python -m benchmarks.scan_quality RUN...

A token is in use if it occurs three times or more in half a million tokens of English, or in as
many of the Universal Declaration of Human Rights in its 400 languages. See real_text.py.
"""

import sys
from collections import Counter

import numpy as np
from transformers import AutoTokenizer

from benchmarks import real_text
from glitchprober.engine.commands.run_lookup import find_run
from glitchprober.engine.records.vocabulary import Verdict
from glitchprober.engine.runs.results import Results
from glitchprober.gp_tui.text import phrases

FEWEST_USES = 3


def report(results):
    texts, broken = results.vocabulary.texts, results.broken
    glitch = results.verdicts == Verdict.glitch
    print(f"{results.manifest.model}: {phrases.tally(results.counts)}")
    print(f"  causes: {dict(Counter(map(results.cause, np.flatnonzero(broken).tolist())))}")
    print(f"  glitch and undertrained: {(glitch & results.undertrained).sum()}")
    print(f"  findings: {[(finding.kind, finding.severity) for finding in results.findings]}")
    tokenizer = AutoTokenizer.from_pretrained(results.run.tokenizer_folder)
    for name, passages in (("English", real_text.passages()), ("UDHR", real_text.declarations())):
        stream = real_text.token_stream(tokenizer, passages)
        in_use = (np.bincount(stream, minlength=len(texts)) >= FEWEST_USES) & results.tested
        accused = [texts[token] for token in np.flatnonzero(in_use & broken)]
        print(f"  broken, of {in_use.sum():,} in use in {name}: {len(accused)} {accused}")
    for name in results.scores:
        if confusion := results.held_out(name):
            print(f"  SVM, {name}: {phrases.quality(confusion)}")


if __name__ == "__main__":
    for run in sys.argv[1:]:
        report(Results(find_run(run)))

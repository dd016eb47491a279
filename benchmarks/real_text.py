"""Real text that the product has never seen, from NLTK's corpora.

    python -m nltk.downloader abc gutenberg reuters udhr2

conda-forge's `nltk_data` has them too. Copy its `corpora` into a folder that only you can write,
since NLTK reads no linked or shared files, and name that folder in NLTK_DATA.
"""

import random
import re

import numpy as np
from nltk import corpus

TOKENS = 500_000
PASSAGE_CHARACTERS = 2000


def passages():
    """News and books, shuffled alike each time."""
    texts = [corpus.reuters.raw(name) for name in corpus.reuters.fileids()[:4000]]
    texts += [corpus.abc.raw(name) for name in corpus.abc.fileids()]
    texts += [corpus.gutenberg.raw(name)[:150_000] for name in corpus.gutenberg.fileids()]
    texts = [re.sub(r"\s+", " ", text) for text in texts]
    cut = [
        text[start : start + PASSAGE_CHARACTERS].partition(" ")[2].rpartition(" ")[0]
        for text in texts
        for start in range(0, len(text), PASSAGE_CHARACTERS)
    ]
    cut = [passage for passage in cut if len(passage) > 200]
    random.Random(0).shuffle(cut)
    return cut


def declarations():
    """The start of the Universal Declaration of Human Rights in each language."""
    return [corpus.udhr2.raw(name)[:PASSAGE_CHARACTERS] for name in corpus.udhr2.fileids()]


def token_stream(tokenizer, texts, count=TOKENS):
    encoded = tokenizer(texts, add_special_tokens=False)["input_ids"]
    return np.array([token for ids in encoded for token in ids][:count])

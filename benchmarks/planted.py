"""Plants faults in a healthy real model, so that a scan or a repair has a known truth.

It uses plain transformers and shares no code with the engine. Seeds from 100 on, and
SmolLM2-360M-Instruct, are kept aside: nothing is tuned on them.
"""

from collections import Counter
from dataclasses import dataclass

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks import real_text

SIDES = ("input", "output", "both")
WHOLE_DAMAGE = ("zero", "mean", "copy", "noise", "scatter")  # scatter: noise around the mean
SHARES = (0.25, 0.5, 0.75, 0.9)  # of the way to the mean row, or to a row of noise
ADDED_ROWS = ("zero", "mean", "noise", "scatter")
FEWEST_USES, MOST_USES = 5, 200  # of a victim, in the real text


@dataclass(frozen=True)
class Fault:
    side: str  # one of SIDES
    damage: str  # one of WHOLE_DAMAGE: what the row becomes, or moves toward
    share: float = 1.0  # of the way there
    is_added: bool = False  # a new token, for a word that was several


def all_faults(tied):
    sides = ("both",) if tied else SIDES
    faults = [Fault(side, damage) for side in sides for damage in WHOLE_DAMAGE]
    faults += [Fault("both", damage, is_added=True) for damage in ADDED_ROWS]
    for side in sides:
        faults += [Fault(side, damage, share) for damage in ("mean", "noise") for share in SHARES]
    return faults


class Planter:
    def __init__(self, name, seed, untie=False):
        self.tokenizer = AutoTokenizer.from_pretrained(name)
        self.model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        self.model.requires_grad_(False)
        self.passages = real_text.passages()
        self.stream = real_text.token_stream(self.tokenizer, self.passages)
        self.random = np.random.default_rng(seed)
        self.faults = {}  # by token
        self.spellings = {}  # of the added tokens, in the healthy model
        torch.manual_seed(seed)
        if untie:
            head = self.model.get_output_embeddings()
            head.weight = torch.nn.Parameter(head.weight.clone(), requires_grad=False)
            self.model.config.tie_word_embeddings = False

    @property
    def matrices(self):
        return {
            "input": self.model.get_input_embeddings().weight,
            "output": self.model.get_output_embeddings().weight,
        }

    @property
    def tied(self):
        return self.matrices["input"] is self.matrices["output"]

    def healthy_tokens(self, count, pattern=lambda text: text.strip().isalpha()):
        """Tokens that real text uses, and that have no fault."""
        uses = np.bincount(self.stream)
        ids = self.random.permutation(np.flatnonzero((uses >= FEWEST_USES) & (uses <= MOST_USES)))
        texts = {int(token): self.tokenizer.decode([token]) for token in ids}
        fit = [t for t, text in texts.items() if len(text) > 3 and pattern(text)]
        return [token for token in fit if token not in self.faults][:count]

    def add_words(self, count):
        """Makes tokens of words that real text uses and that are several tokens now."""
        words = Counter(word for passage in self.passages for word in passage.split())
        fit = [f" {w}" for w, uses in words.items() if uses >= FEWEST_USES and w.isalpha()]
        pieces = dict(zip(fit, self.tokenizer(fit, add_special_tokens=False)["input_ids"]))  # noqa: B905
        fit = [word for word in fit if len(pieces[word]) > 1 and len(word) > 6]
        chosen = self.random.choice(fit, count, replace=False).tolist()
        self.tokenizer.add_tokens(chosen)
        if len(self.tokenizer) > len(self.matrices["input"]):
            self.model.resize_token_embeddings(len(self.tokenizer), mean_resizing=False)
            self.model.requires_grad_(False)
        ids = self.tokenizer.convert_tokens_to_ids(chosen)
        self.spellings |= {token: pieces[word] for token, word in zip(ids, chosen, strict=True)}
        return ids

    def plant(self, faults, **choice):
        """Each fault gets a token of its own."""
        added = [fault for fault in faults if fault.is_added]
        others = [fault for fault in faults if not fault.is_added]
        self.faults |= zip(self.healthy_tokens(len(others), **choice), others, strict=True)
        if added:
            self.faults |= zip(self.add_words(len(added)), added, strict=True)
        self.originals = dict(zip(self.faults, self.healthy_tokens(len(faults)), strict=True))
        for side, matrix in self.matrices.items():
            if self.tied and side == "output":
                continue
            mean, size = matrix.mean(0), matrix.norm(dim=1).median()
            spread = matrix.std(0)
            for token, fault in self.faults.items():
                if fault.side in (side, "both"):
                    noise = torch.nn.functional.normalize(torch.randn_like(mean), dim=0) * size
                    copy = matrix[self.originals[token]]
                    rows = {"zero": 0 * mean, "mean": mean, "copy": copy, "noise": noise}
                    rows["scatter"] = mean + torch.randn_like(mean) * spread
                    matrix[token] = matrix[token].lerp(rows[fault.damage], fault.share)

    def save(self, folder):
        self.model.save_pretrained(folder)
        self.tokenizer.save_pretrained(folder)

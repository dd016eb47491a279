"""The split repair: the tokenizer no longer produces a token, and spells it with its pieces."""

from collections import defaultdict
from dataclasses import replace
from functools import cached_property
from typing import Any

import orjson
import torch
from tokenizers import Tokenizer

from glitchprober.engine.errors import InputError
from glitchprober.engine.model.language_model import LanguageModel
from glitchprober.engine.repair.method import Method
from glitchprober.engine.repair.patch import Patch
from glitchprober.engine.repair.split.limits import harm_reason, within_limits
from glitchprober.engine.repair.streams import BEFORE
from glitchprober.engine.runs.fixes import Repair
from glitchprober.engine.steps import Steps

CHECK_CONTEXTS = 12


class Merges:
    """A BPE tokenizer's merges, by id."""

    def __init__(self, model: LanguageModel) -> None:
        backend = getattr(model.tokenizer, "backend_tokenizer", None)
        self._data: dict[str, Any] = orjson.loads(backend.to_str()) if backend else {"model": {}}
        if self._data["model"].get("type") != "BPE":
            raise InputError(
                "split needs a BPE tokenizer, and this is none. Use --method embedding."
            )
        self._ids: dict[str, int] = self._data["model"]["vocab"]
        self.pieces = {token: piece for piece, token in self._ids.items()}
        self.added = {token["id"] for token in self._data["added_tokens"]}
        self.parts: dict[int, set[int]] = defaultdict(set)  # that merge into each token
        for left, right in self._data["model"]["merges"]:
            self.parts[self._ids[left + right]] |= {self._ids[left], self._ids[right]}

    def without(self, tokens: set[int]) -> Tokenizer:
        """Ids stay as they are, so the tokens can still be decoded."""
        model = self._data["model"]
        merges = [pair for pair in model["merges"] if self._ids["".join(pair)] not in tokens]
        return Tokenizer.from_str(
            orjson.dumps(self._data | {"model": model | {"merges": merges}}).decode()
        )

    def needed(self, tokens: set[int]) -> dict[int, int]:
        """Those of `tokens` that a staying token is merged from, each with such a token."""
        needed: dict[int, int] = {}
        staying = [token for token in self.parts if token not in tokens]
        for token in staying:
            for part in self.parts.get(token, set()) & tokens - needed.keys():
                needed[part] = token
                staying.append(part)
        return needed

    def spellings(self, tokens: set[int]) -> dict[int, list[int]]:
        model = self.without(tokens).model
        return {token: [p.id for p in model.tokenize(self.pieces[token])] for token in tokens}


class SplitPatch(Patch):
    def spell(self, ids: list[int]) -> list[int]:
        return [piece for token in ids for piece in self.spellings.get(token, [token])]

    def encode(self, texts: list[str]) -> list[list[int]]:
        return [e.ids for e in self.tokenizer.encode_batch(texts, add_special_tokens=False)]

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return Merges(self.model).without(set(self.ids))


class SplitMethod(Method):
    def prepare(self, tokens: list[int]) -> Steps[None]:
        merges = self._merges
        self.obstacles = {t: "a single byte has no pieces" for t in tokens if t not in merges.parts}
        self.obstacles |= {t: "an added token has no merge" for t in tokens if t in merges.added}
        self.obstacles |= self._needed(set(tokens) - self.obstacles.keys())
        self._spellings = merges.spellings(set(tokens) - self.obstacles.keys())
        for token, spelling in self._spellings.items():
            if spelling == [token]:
                self.obstacles[token] = "this tokenizer finds whole words without merges"
        if self._spellings:
            self._library = yield from self.setup.library(list(self._spellings))

    def repair(self, block: list[int]) -> Steps[list[Repair]]:
        repairs = []
        for token in block:
            next_token, surprise = self._measure(token, self._spellings[token])
            share = self._library.share(token)
            repair = Repair(
                token, share=share, next_nats=next_token, total_nats=next_token + surprise
            )
            reason = harm_reason(repair)
            repairs.append(repair.left_alone(reason) if reason else repair)
            yield
        return repairs

    def settle(self, repairs: list[Repair]) -> Steps[list[Repair]]:
        """A token that stays, for its harm, keeps its parts. That changes other spellings."""
        repairs = yield from super().settle(within_limits(repairs))
        going = {repair.id for repair in repairs if not repair.reason}
        reasons = self._needed(going)
        spellings = self._merges.spellings(going - reasons.keys())
        return [
            r.left_alone(reasons[r.id])
            if r.id in reasons
            else replace(r, spelling=spellings.get(r.id, []))
            for r in repairs
        ]

    def patch(self, repairs: list[Repair]) -> Patch:
        return SplitPatch(self.model, [r.id for r in repairs], {r.id: r.spelling for r in repairs})

    def _needed(self, tokens: set[int]) -> dict[int, str]:
        needed = self._merges.needed(tokens)
        return {
            token: f"a token that stays is merged from it: id {user}"
            for token, user in needed.items()
        }

    @torch.no_grad()
    def _measure(self, token: int, pieces: list[int]) -> tuple[float, float]:
        """Harm right after the pieces, and how much less likely they are than the token."""
        invent = not self.setup.vocabulary.looks_untrained[token]
        found = self._library.contexts(token, CHECK_CONTEXTS, invent)
        if not len(found):
            return 0, 0
        before = torch.tensor(found[:, :BEFORE], device=self.model.device)
        rows, logprobs, totals = self.setup.text_head.start(len(found)), [], []
        rows.advance(before[:, :-1])
        for spelling in ([token], pieces):
            ids = torch.cat([before[:, -1:], before.new_tensor(spelling).expand(len(found), -1)], 1)
            logits = rows.fork(list(range(len(found)))).run(ids, ids.shape[1])
            logprobs.append(logits.log_softmax(-1, dtype=torch.float32))
            totals.append(logprobs[-1][:, :-1].gather(-1, ids[:, 1:, None]).sum() / len(found))
        old, new = (each[:, -1] for each in logprobs)
        if invent:
            moved = (old.exp() * (old - new)).sum(-1)
        else:  # an untrained token's predictions were noise: the real text decides
            moved = (old - new).gather(1, before.new_tensor(found[:, BEFORE + 1, None]))
        return float(moved.mean()), float(totals[0] - totals[1])

    @cached_property
    def _merges(self) -> Merges:
        return Merges(self.model)

"""Chooses for each token what it is to imitate, and which of its rows change."""

import re
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from functools import cached_property

from glitchprober.engine.diagnose.examiner import FILLERS
from glitchprober.engine.diagnose.spelling import Speller
from glitchprober.engine.diagnose.spelling_test import READS_ABOVE, LeanTest
from glitchprober.engine.errors import InputError
from glitchprober.engine.model.tokens import encoder_without_added_tokens
from glitchprober.engine.probes.passes import Passes
from glitchprober.engine.probes.prompts import encode_tail
from glitchprober.engine.records.drift import Side
from glitchprober.engine.repair.setup import RepairSetup
from glitchprober.engine.runs.scorecards import TeacherKind
from glitchprober.engine.steps import Steps

LONGEST_TEACHER, LONGEST_ANSWER = 64, 4  # tokens
# A base model has no chat template that would say which marker ends a turn.
END_OF_TURN_NAMES = re.compile(r"<\|?(im_end|eot_id|end_of_turn|end)\|?>")
END_OF_TEXT_NAMES = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>")


@dataclass(frozen=True)
class Teacher:
    token: int
    kind: TeacherKind
    ids: list[int]  # what the model reads in the token's place
    changes_input: bool
    changes_output: bool
    unspaced: tuple[int, ...] = ()  # how the token's text begins without its leading space


class Teachers:
    def __init__(
        self, setup: RepairSetup, meanings: dict[int, str], drifted: dict[int, list[Side]]
    ) -> None:
        self._drifted = drifted
        self._setup, self._model = setup, setup.model
        self._broken = setup.results.broken
        self._meanings = {token: self._meaning(token, text) for token, text in meanings.items()}

    def choose(self, tokens: list[int], in_reference: Collection[int]) -> Steps[dict[int, Teacher]]:
        """Leaves out those that have none."""
        results, teachers = self._setup.results, {}
        # These two causes say nothing of the input row.
        unsure = [t for t in tokens if results.cause(t) in ("intrusive", "non-finite")]
        understood = yield from self._understood(unsure)
        for token in tokens:
            cause = results.cause(token)
            is_understood = token in understood or cause == "unspeakable"
            changes_output = bool(self._broken[token]) and cause != "unreadable"
            if token in self._meanings:
                teachers[token] = Teacher(
                    token, "text", self._meanings[token], True, changes_output
                )
            elif token in in_reference:
                is_misread = self._broken[token] or "input" in self._drifted[token]
                teachers[token] = Teacher(token, "reference", [token], bool(is_misread), True)
            elif not self._broken[token]:
                teachers[token] = Teacher(token, "itself", [token], True, False)
            elif is_understood and not self._model.must_stay_tied:
                teachers[token] = Teacher(token, "itself", [token], False, True)
            elif end := self._end_of_text(token):
                teachers[token] = Teacher(token, "end-of-text", end, True, changes_output)
            elif spelling := self.spell(token):
                teachers[token] = Teacher(token, "spelling", spelling, True, changes_output)
            elif token in unsure:  # it can still be kept from spoiling other text
                teachers[token] = Teacher(token, "itself", [token], False, True)
        return {t: replace(each, unspaced=self._unspaced(t)) for t, each in teachers.items()}

    def spell(self, token: int) -> list[int]:
        """An added token's text is best spelled as it was before, which is how the model saw it.
        Empty if there is no spelling in sound tokens."""
        if self._setup.vocabulary.reasons.get(token, "control") != "control":
            return []
        spelling = []
        if token in self._added:
            spelling = self._unadded(self._setup.vocabulary.texts[token])
        if not self._is_sound(spelling):
            spelling = self._speller.spell(token) or []
        return spelling if self._is_sound(spelling) else []

    def _unspaced(self, token: int) -> tuple[int, ...]:
        text = self._setup.vocabulary.texts[token].lstrip()
        ids = encode_tail(self._model.tokenizer, text)[:LONGEST_ANSWER] if text else []
        return tuple(ids) if self._is_sound(ids) else (token,)

    def _meaning(self, token: int, text: str) -> list[int]:
        ids = encode_tail(self._model.tokenizer, text)
        if token in ids:  # the text is the token's own, or holds it
            own = self.spell(token) or [token]
            ids = [piece for each in ids for piece in (own if each == token else [each])]
        if token in ids or not self._is_sound(ids):
            raise InputError(
                f"--as {token} needs a text of 1 to {LONGEST_TEACHER} tokens that are not broken "
                "themselves. Word it differently."
            )
        return ids

    def _is_sound(self, ids: list[int]) -> bool:
        if not 0 < len(ids) <= LONGEST_TEACHER or max(ids) >= len(self._broken):
            return False
        return not self._broken[ids].any()

    def _end_of_text(self, token: int) -> list[int]:
        """For a marker that ends a turn, the sound token that ends a text, if there is one."""
        model, text = self._model, self._setup.vocabulary.texts[token]
        is_stop = "stop" in model.markers.roles.get(token, [])
        if not is_stop and not END_OF_TURN_NAMES.fullmatch(text):
            return []
        # Setting up a chat often makes the marker the `eos_token`, so the old one goes by name.
        named = map(model.tokenizer.get_added_vocab().get, END_OF_TEXT_NAMES)
        ends = [*named, model.tokenizer.eos_token_id, *model.markers.stop_ids]
        return [end for end in ends if end is not None and self._is_sound([end])][:1]

    def _understood(self, tokens: list[int]) -> Steps[set[int]]:
        setup, vocabulary = self._setup, self._setup.vocabulary
        tokens = [token for token in tokens if not vocabulary.looks_untrained[token]]
        if not tokens or self._model.is_tied:
            return set()
        probe = setup.manifest.probes[-1]
        passes = Passes(self._model, probe.suppressed_ids, len(tokens) * 2)
        fillers = setup.common_words[-FILLERS:]
        test = LeanTest(vocabulary, self._speller, probe, passes, fillers)
        reading = yield from test.reading(tokens)
        return {token for token in tokens if reading[token] >= READS_ABOVE}

    @cached_property
    def _added(self) -> set[int]:
        return set(self._model.tokenizer.added_tokens_decoder)

    @cached_property
    def _unadded(self) -> Callable[[str], list[int]]:
        return encoder_without_added_tokens(self._model.tokenizer)

    @cached_property
    def _speller(self) -> Speller:
        return Speller(self._setup.vocabulary, self._broken, self._setup.encode)

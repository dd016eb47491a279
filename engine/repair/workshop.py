"""What every repair method works with: the model, the scan's results, and ordinary text."""

from functools import cached_property
from itertools import groupby

from engine.detect.control import control_words
from engine.model.decoding import Decoder, Outcome
from engine.model.loading import LanguageModel
from engine.model.prompts import compile_probe
from engine.model.rows import Head
from engine.model.tokens import encode
from engine.probe import Probe
from engine.repair import writing
from engine.repair.contexts import AFTER, BEFORE, Library, Stream
from engine.repair.patch import Patch, PatchedHead
from engine.runs.results import Results
from engine.steps import Steps
from engine.texts import real_texts
from engine.worker import Job
from profiles.probe import SLOT, ProbeSpec


class Workshop:
    def __init__(self, model: LanguageModel, results: Results, keep: list[str], job: Job) -> None:
        self.model, self.results, self.job = model, results, job
        self.run, self.manifest, self.vocabulary = results.run, results.manifest, results.vocabulary
        assert job.held.resident
        self.resident, self._keep = job.held.resident, keep
        longest = max(self.manifest.probes, key=lambda p: p.longest)
        model.forward.check(longest.head_ids, longest.longest)

    @cached_property
    def text_start(self) -> list[int]:
        """What plain text begins with."""
        return compile_probe(ProbeSpec(name="text", template=f"\n{SLOT}"), self.model).head_ids

    @cached_property
    def text_head(self) -> Head:
        return self.model.forward.head(self.text_start)

    @cached_property
    def common_words(self) -> list[int]:
        return control_words(self.vocabulary)

    def encode(self, text: str) -> list[int]:
        return encode(self.model.tokenizer, [text])[0]

    def library(self, tokens: list[int]) -> Steps[Library]:
        """Text in which to look for these tokens. The model writes its share once for each run."""
        if self.resident.streams is None:
            texts = real_texts("hold").values()
            self.resident.streams = [Stream.of(self.model, pieces) for pieces in texts]
        real = [Stream.of(self.model, self._keep)] * bool(self._keep) + self.resident.streams
        if self.vocabulary.looks_untrained[tokens].all():
            return Library(real, None)
        if (written := self.run.read("fixes/writing")) is None:
            written = yield from writing.write(
                self.model,
                self.text_head,
                (BEFORE, AFTER),
                lambda done, total: self.job.stage("write", done, total),
            )
            self.job.stage("write", len(written["ids"]), len(written["ids"]))
            self.run.write("fixes/writing", **written)
        return Library(real, written)

    def test(self, probe: Probe, ids: list[int], patch: Patch) -> Steps[dict[int, Outcome]]:
        """As the scan tests, with a patch on and room in the reply for a longer spelling."""
        head = PatchedHead(patch, self.model.forward.head, probe.head_ids)

        def shape(token: int) -> tuple[int, int]:
            return len(patch.spell([token])), patch.reply_tokens([token], probe.max_new_tokens)

        outcomes: dict[int, Outcome] = {}
        for (_, length), group in groupby(sorted(ids, key=shape), key=shape):
            roomy = probe.model_copy(update={"max_new_tokens": length})
            decoder = Decoder(self.model, self.vocabulary.texts, roomy, head, note=self.job.note)
            decoder.spell = patch.spell
            outcomes |= yield from decoder.test(list(group))
        return outcomes

"""What every repair method works with: the model, the scan's results, and ordinary text."""

from functools import cached_property
from itertools import groupby

from glitchprober.engine.jobs.job import Job
from glitchprober.engine.model.language_model import LanguageModel
from glitchprober.engine.model.rows import Head
from glitchprober.engine.model.tokens import encode
from glitchprober.engine.probes.control import control_words
from glitchprober.engine.probes.decoding import Decoder
from glitchprober.engine.probes.prompts import compile_probe
from glitchprober.engine.probes.replies import Outcome
from glitchprober.engine.records.probe import Probe
from glitchprober.engine.repair.patch import Patch, head_for
from glitchprober.engine.repair.real_text import real_texts
from glitchprober.engine.repair.split import writing
from glitchprober.engine.repair.streams import AFTER, BEFORE, Library, Stream
from glitchprober.engine.runs.results import Results
from glitchprober.engine.steps import Steps
from glitchprober.profiles.probe import SLOT, ProbeSpec


class RepairSetup:
    def __init__(self, model: LanguageModel, results: Results, keep: list[str], job: Job) -> None:
        self.model, self.results, self.job = model, results, job
        self.run, self.manifest, self.vocabulary = results.run, results.manifest, results.vocabulary
        self._keep = keep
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
        prepared = self.model.prepared
        if "real text" not in prepared:
            texts = real_texts("contexts").values()
            prepared["real text"] = [Stream.of(self.model, pieces) for pieces in texts]
        real = prepared["real text"]
        if self._keep:
            real = [Stream.of(self.model, self._keep), *real]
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
        head = head_for(patch, probe.head_ids)

        def shape(token: int) -> tuple[int, int]:
            return len(patch.spell([token])), patch.reply_tokens([token], probe.max_new_tokens)

        outcomes: dict[int, Outcome] = {}
        for (_, length), group in groupby(sorted(ids, key=shape), key=shape):
            roomy = probe.model_copy(update={"max_new_tokens": length})
            decoder = Decoder(self.model, self.vocabulary.texts, roomy, head, note=self.job.note)
            decoder.spell = patch.spell
            outcomes |= yield from decoder.test(list(group))
        return outcomes

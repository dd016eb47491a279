"""What a scan needs from a model, wherever it runs."""

from abc import ABC, abstractmethod

from glitchprober.engine.diagnose.row_hints import NoHints
from glitchprober.engine.diagnose.spelling import Speller
from glitchprober.engine.diagnose.spelling_test import SpellingTest
from glitchprober.engine.model.language_model import LanguageModel, Tokenized
from glitchprober.engine.probes.passes import Scorer
from glitchprober.engine.probes.replies import Tester
from glitchprober.engine.records.diagnosis import Finding
from glitchprober.engine.records.probe import Probe
from glitchprober.engine.records.vocabulary import Floats, Vocabulary
from glitchprober.engine.steps import Steps


class Backend(ABC):
    model: Tokenized
    loaded: LanguageModel | None = None  # features, the SVM and a look at the rows need this
    stop_ids: list[int]  # what its generation stops on

    @property
    @abstractmethod
    def vocabulary(self) -> Vocabulary: ...

    @abstractmethod
    def decoder(self, probe: Probe) -> Tester: ...

    @abstractmethod
    def scorer(self, probe: Probe) -> Scorer:
        """With the probe's suppressed tokens."""

    @abstractmethod
    def spelling_test(self, speller: Speller, probe: Probe, fillers: list[int]) -> SpellingTest: ...

    @abstractmethod
    def probability_taken(self) -> Steps[Floats | None]:
        """See intrusion.py."""

    @abstractmethod
    def answer(self, prompts: list[list[int]], suppressed_ids: list[int]) -> Steps[list[list[int]]]:
        """Greedy replies for the stop check, each with the token that ends it, if one does."""

    @abstractmethod
    def block_size(self, probe: Probe) -> Steps[int]:
        """Tokens between two checkpoints."""

    def hints(self) -> NoHints:
        return NoHints()

    def config_findings(self, explained: list[int]) -> list[Finding]:
        """About markers that another finding has not `explained`, and about tying."""
        return []

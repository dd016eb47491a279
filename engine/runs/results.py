"""What a run has found so far, read from its folder."""

from dataclasses import dataclass
from functools import cached_property
from typing import get_args

import numpy as np
from pydantic import BaseModel

from glitchprober.engine.errors import InputError
from glitchprober.engine.jobs.progress import Progress, State
from glitchprober.engine.records import findings
from glitchprober.engine.records.diagnosis import Cause, Diagnosis, Finding
from glitchprober.engine.records.findings import Subject
from glitchprober.engine.records.probe import Probe, judge
from glitchprober.engine.records.vocabulary import Flags, Floats, Ids, Verdict, is_readable
from glitchprober.engine.runs.catalog import named_counts, state_of
from glitchprober.engine.runs.folder import Run, chunk, unpack
from glitchprober.engine.runs.manifest import BlockStage
from glitchprober.engine.runs.metrics import Confusion
from glitchprober.engine.settings import IN_MEMORY, TokenGroup

ABOUT_THE_SVM = ("No classifier", "This architecture has no")  # how such notes begin


@dataclass(frozen=True)
class ClassifierFit:
    """What came of fitting the classifier on the sample."""

    feature_sets: list[str]  # one SVM each; the first gives a token's `score`
    obstacle: str | None  # why there is no SVM
    ids: Ids
    plane: Floats  # [sample, 2]: the first two components of the paper's features
    explained: Floats  # each component's share of the variance


class Cost(BaseModel, frozen=True):
    """Of the scan, over all the jobs that it took, without loading the model."""

    seconds: float = 0.0
    peak_memory: int = 0  # bytes on the device, weights included


class Results:
    """`refresh` takes in what was written since. One thread may refresh while another reads."""

    def __init__(self, run: Run) -> None:
        self.run, self.manifest, self.vocabulary = run, run.manifest, run.vocabulary
        self.verdicts = np.full(len(self.vocabulary), Verdict.unchecked, dtype=np.int8)
        self.verdicts[list(self.vocabulary.reasons)] = Verdict.untestable
        # The reply to the scan's probe, then to each confirmation probe that it was put to.
        self.replies: dict[int, tuple[str, ...]] = {}  # tuples, which cost the collector nothing
        # Of the token's own id in the scan's probe; NaN where that is not known.
        self.probabilities = np.full(len(self.vocabulary), np.nan, dtype=np.float32)
        checkup = self.manifest.checkup
        self.diagnoses: dict[int, Diagnosis] = checkup.diagnoses if checkup else {}
        self.scores: dict[str, Floats] = {}  # by feature set; NaN where there is none
        self.training: ClassifierFit | None = None
        self.progress = Progress()
        self.state: State = "interrupted"
        self.labelled: set[int] = set()  # blocks
        self.scored: set[int] = set()
        self.refresh()

    @property
    def version(self) -> tuple[object, ...]:
        """Changes when the results do."""
        return self.run.path, len(self.labelled), len(self.scored), bool(self.training), self.state

    @property
    def stages(self) -> dict[BlockStage, tuple[int, int]]:
        """Tokens done, and planned."""
        tally: dict[BlockStage, tuple[int, int]] = {}
        for index, block in enumerate(self.manifest.blocks):
            done, total = tally.get(block.stage, (0, 0))
            size = len(block.ids)
            tally[block.stage] = done + size * (index in self.labelled), total + size
        if "hunt" in tally:
            tested = len(self.replies)
            tally["hunt"] = tested, tested * (len(self.labelled) == len(self.manifest.blocks))
        return tally

    def read_cost(self) -> Cost:
        return self.run.read_record("cost", Cost) or Cost()

    def refresh(self) -> None:
        progress = self.run.read_progress()  # before the chunks, so that "finished" covers them all
        self.refresh_chunks()
        self.progress = progress or self.progress
        complete = len(self.labelled) == len(self.manifest.blocks)
        self.state = state_of(self.run, progress, complete)

    def refresh_chunks(self) -> None:
        for block in self.run.blocks_with("labels") - self.labelled:
            self._take_labels(block)
        self.training = self.training or self._read_training()
        for block in self.run.blocks_with("scores") - self.scored if self.scores else ():
            self._take_scores(block)

    def _take_labels(self, block: int) -> None:
        if labels := self.run.read(chunk("labels", block)):
            self.replies.update(
                zip(labels["ids"].tolist(), map(tuple, unpack(labels["replies"])), strict=True)
            )
            if self.manifest.checkup:
                self.probabilities[labels["ids"]] = labels["probabilities"]
                found = {t: Diagnosis(**fields) for t, fields in unpack(labels["diagnoses"])}
                self.diagnoses = self.diagnoses | found  # a new one, since others may be reading
            self.verdicts[labels["ids"]] = labels["verdicts"]
            self.labelled.add(block)

    def _take_scores(self, block: int) -> None:
        if stored := self.run.read(chunk("scores", block)):
            for name, scores in self.scores.items():
                scores[stored["ids"]] = stored[name]
            self.scored.add(block)

    def _read_training(self) -> ClassifierFit | None:
        if not (stored := self.run.read("classifier", "about", "ids", "plane", "explained")):
            return None
        training = ClassifierFit(**unpack(stored.pop("about")) | stored)
        self.scores = {
            name: np.full(len(self.vocabulary), np.nan, dtype=np.float32)
            for name in training.feature_sets
        }
        return training

    @property
    def counts(self) -> dict[str, int]:
        return named_counts(np.bincount(self.verdicts, minlength=len(Verdict)))

    @property
    def tested(self) -> Flags:
        return self.verdicts <= Verdict.glitch

    @property
    def failed(self) -> Flags:
        failed: Flags = self.tested & (self.verdicts != Verdict.normal)
        return failed

    @property
    def undertrained(self) -> Flags:
        """Glitch tokens, and control tokens, whose embedding looks untrained."""
        flagged: Flags = (self.verdicts == Verdict.glitch) | self.control
        return flagged & self.vocabulary.looks_untrained

    @property
    def broken(self) -> Flags:
        """Tokens that have a cause. Format 1 has no causes: there, the under-trained ones."""
        if not self.manifest.checkup:
            return self.undertrained
        flags = np.zeros(len(self.vocabulary), dtype=bool)
        flags[[token for token, found in self.diagnoses.items() if found.cause]] = True
        return flags

    @property
    def broken_ids(self) -> list[int]:
        """Worst first."""
        order = self.worst_first()
        return [int(token) for token in order[self.broken[order]]]

    @property
    def has_weights(self) -> bool:
        """Whether a job could load the model."""
        return not self.manifest.settings.server and self.subject.run is not None

    @property
    def no_classifier(self) -> str | None:
        """Why a strategy that has a classifier got none."""
        return self.training.obstacle if self.training else self.manifest.no_classifier

    @property
    def gaps(self) -> list[str]:
        """What the verdicts and findings leave out."""
        return [note for note in self.manifest.notes if not note.startswith(ABOUT_THE_SVM)]

    def cause(self, token: int) -> Cause | None:
        diagnosis = self.diagnoses.get(token)
        return diagnosis.cause if diagnosis else None

    @property
    def cause_counts(self) -> dict[Cause, int]:
        causes = [diagnosis.cause for diagnosis in self.diagnoses.values()]
        return {cause: causes.count(cause) for cause in get_args(Cause)}

    @property
    def findings(self) -> list[Finding]:
        """Worst first, as far as the scan has come."""
        return self.findings_without(set())

    @property
    def subject(self) -> Subject:
        is_in_memory = self.manifest.model.startswith(IN_MEMORY)
        return Subject(None if is_in_memory else self.run.name, self.manifest.revision)

    def findings_without(self, allowed: set[int]) -> list[Finding]:
        """`allowed` tokens are yet to be trained, so a model may not stop with one of them."""
        about_model = []
        for finding in self.manifest.checkup.findings if self.manifest.checkup else []:
            if finding.kind == "never-stops" and allowed.intersection(finding.ids):
                finding = finding.model_copy(update={"severity": "warning"})
            about_model.append(finding)
        causes = self.causes_without(allowed)
        return findings.collect(about_model, causes, self.vocabulary, self.subject)

    def causes_without(self, allowed: set[int]) -> dict[int, Cause | None]:
        """Of the broken tokens, worst first. No training mends a row that is not finite."""
        causes = {token: self.cause(token) for token in self.broken_ids}
        return {
            t: cause for t, cause in causes.items() if t not in allowed or cause == "non-finite"
        }

    def group(self, name: TokenGroup) -> Flags:
        """Of the other three, each holds the narrower ones, with the untrained control tokens."""
        if name == "broken":
            return self.broken
        wider = self.failed if name == "failed" else self.verdicts == Verdict.glitch
        flags: Flags = self.undertrained | (wider & (name != "undertrained"))
        return flags

    def require_group(self, name: TokenGroup) -> Flags:
        if name == "undertrained" and self.manifest.settings.server:
            raise InputError(
                f"Run {self.run.name} is of a server, whose rows cannot be seen, so nothing is "
                "known to be under-trained. Use --tokens broken."
            )
        return self.group(name)

    @cached_property
    def leads(self) -> Floats:
        """[tokens, probes]: the least lead of a reply's token over the runner-up, in nats."""
        leads = np.full((len(self.vocabulary), len(self.manifest.probes)), np.nan, np.float32)
        for block in self.labelled:
            labels = self.run.require(chunk("labels", block))
            leads[labels["ids"]] = labels["leads"]
        return leads

    @property
    def broken_template_ids(self) -> list[int]:
        """Broken control tokens that the chat template writes."""
        broken = self.broken
        return [token for token in self.vocabulary.template_ids if broken[token]]

    @property
    def score(self) -> Floats:
        none = np.broadcast_to(np.float32(np.nan), len(self.vocabulary))
        return next(iter(self.scores.values()), none)

    def evidence(self, token: int) -> list[tuple[Probe, str, bool]]:
        """(probe, reply, passed) for each probe that the token was put to."""
        probes, text = self.manifest.probes, self.vocabulary.texts[token]
        return [
            (probe, reply, bool(judge(probe.match, text, reply, complete=True)))
            for probe, reply in zip(probes, self.replies.get(token, ()), strict=False)
        ]

    def worst_first(self) -> Ids:
        """Broken tokens, then by verdict; within each, the least trained embedding first. A
        broken token that one can read comes before control bytes and the like."""
        ranks = np.empty(len(Verdict), dtype=np.int8)
        ranks[[Verdict.glitch, Verdict.fragile, Verdict.normal]] = 1, 2, 3
        ranks[[Verdict.unchecked, Verdict.untestable]] = 4, 5
        rank = np.where(self.broken, 0, ranks[self.verdicts]).astype(np.int8)
        texts, unreachable = self.vocabulary.texts, self.vocabulary.unreachable
        for token in np.flatnonzero(rank == 0).tolist():
            rank[token] -= is_readable(texts[token]) and not unreachable[token]
        rank[self.broken_template_ids] = -2
        order: Ids = self._by_indicator[np.argsort(rank[self._by_indicator], kind="stable")]
        return order

    def cross_validated(self, feature_set: str) -> Confusion | None:
        """On the sample, each token scored by an SVM that was fitted without it."""
        return self._confusion(feature_set, self._stage_ids["sample"])

    def held_out(self, feature_set: str) -> Confusion | None:
        """On all tokens outside the sample, once each of them is tested."""
        return self._confusion(feature_set, self._stage_ids["screen"])

    def _confusion(self, feature_set: str, ids: Ids) -> Confusion | None:
        scores = self.scores[feature_set][ids]
        if not len(ids) or not self.tested[ids].all() or np.isnan(scores).any():
            return None
        return Confusion.of(scores > 0, self.failed[ids])

    @cached_property
    def _stage_ids(self) -> dict[str, Ids]:
        blocks = self.manifest.blocks
        return {
            stage: np.array([t for b in blocks if b.stage == stage for t in b.ids], dtype=np.int64)
            for stage in ("sample", "screen")
        }

    @cached_property
    def _by_indicator(self) -> Ids:
        return np.argsort(self.vocabulary.indicator, kind="stable")

    @cached_property
    def control(self) -> Flags:
        flags = np.zeros(len(self.vocabulary), dtype=bool)
        flags[[i for i, reason in self.vocabulary.reasons.items() if reason == "control"]] = True
        return flags

"""Findings about training data, as it meets one model."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from glitchprober.engine.data.search import Hit, HitKind
from glitchprober.engine.data.stops import StopTally
from glitchprober.engine.escapes import printable
from glitchprober.engine.records.diagnosis import Cause, Finding
from glitchprober.engine.records.findings import Subject, fix_call, how_to_train, names
from glitchprober.engine.records.vocabulary import Vocabulary

MOST_EXAMPLES = 0.9  # an error is what all but a few examples get wrong


@dataclass
class DataSurvey:
    stops: StopTally
    end_of_turn: int | None
    problems: list[str]
    first_hits: dict[tuple[HitKind, int], Hit] = field(default_factory=dict)

    def ids(self, kind: HitKind) -> list[int]:
        return [token for found, token in self.first_hits if found == kind]

    def place(self, kind: HitKind, token: int) -> str:
        hit = self.first_hits[kind, token]
        return printable(f"{hit.file}:{hit.line}")


def data_findings(
    survey: DataSurvey,
    causes: Mapping[int, Cause | None],
    allowed: set[int],
    vocabulary: Vocabulary,
    subject: Subject,
) -> list[Finding]:
    """`causes` has the broken tokens that are not `allowed`."""
    found = [
        _broken(survey, [t for t in survey.ids("token") if t in causes], vocabulary, subject),
        _without_row(survey, vocabulary),
        _markers(survey, allowed, vocabulary),
        _stop_missing(survey, vocabulary),
        _stop_masked(survey, vocabulary),
    ]
    return [finding for finding in found if finding]


def _broken(
    survey: DataSurvey, ids: list[int], vocabulary: Vocabulary, subject: Subject
) -> Finding | None:
    if not ids:
        return None
    return Finding(
        kind="broken-tokens",
        ids=ids,
        message=f"The data holds broken tokens, first at {survey.place('token', ids[0])}: "
        f"{names(ids, vocabulary)}.",
        advice=f"Give them rows first with {fix_call(subject)}, or "
        f"train their rows ({how_to_train(ids)}) and accept them with --allow.",
    )


def _without_row(survey: DataSurvey, vocabulary: Vocabulary) -> Finding | None:
    ids = survey.ids("no-row")
    if not ids:
        return None
    advice = "The tokenizer has no such id. Tokenize the data again, with this model's tokenizer."
    if set(ids).issubset(vocabulary.beyond_matrix):
        resize = f"resize_token_embeddings({vocabulary.beyond_matrix[-1] + 1})"
        advice = f"Call {resize}, and train the new rows ({how_to_train(ids)})."
    return Finding(
        kind="ids-beyond-matrix",
        ids=sorted(ids),
        message=f"The data holds id {ids[0]} at {survey.place('no-row', ids[0])}, and the "
        f"embedding matrix has only {len(vocabulary):,} rows, so training would crash.",
        advice=advice,
    )


def _markers(survey: DataSurvey, allowed: set[int], vocabulary: Vocabulary) -> Finding | None:
    ids = survey.ids("marker")
    if not ids:
        return None
    return Finding(
        kind="marker-in-message",
        severity="warning" if allowed.issuperset(ids) else "error",
        ids=ids,
        message=f"A message's own text holds a marker, first at {survey.place('marker', ids[0])}: "
        f"{names(ids, vocabulary)}.",
        advice="The model reads it as the edge of a turn. Remove it from the text. If the messages "
        "went through a chat template already, give them without it.",
    )


def _stop_missing(survey: DataSurvey, vocabulary: Vocabulary) -> Finding | None:
    stops, ids = survey.stops, _ending_ids(survey)
    lacking = stops.examples - stops.showing
    if not ids:
        return None
    advice = f"End each example with {names(ids[:1], vocabulary)}, or the model unlearns stopping."
    if lacking > stops.examples / 2:
        return Finding(
            kind="stop-token-missing",
            severity="warning" if stops.showing else "error",
            ids=ids,
            message=f"{lacking:,} of {stops.examples:,} examples never show a stop token.",
            advice=f"{advice} A limit on their length may be cutting it off.",
        )
    if stops.has_text and not stops.examples and not stops.text_shows:
        return Finding(
            kind="stop-token-missing",
            severity="warning",
            ids=ids,
            message="The data is plain text that never shows a stop token.",
            advice=f"{advice} TRL's SFTTrainer adds it by itself, and a plain Trainer does not.",
        )
    return None


def _stop_masked(survey: DataSurvey, vocabulary: Vocabulary) -> Finding | None:
    stops, ids = survey.stops, _ending_ids(survey)[:1]
    is_pad = bool(ids) and "pad" in vocabulary.roles[ids[0]]
    advice = "Mask labels by their position, and leave the answer's stop token among them."
    if is_pad:
        advice = (
            "Give the tokenizer another pad token, or mask labels by their position. transformers' "
            "DataCollatorForLanguageModeling masks them by this id, and TRL's collator does not."
        )
    if stops.masked > MOST_EXAMPLES * stops.labelled:
        return Finding(
            kind="stop-token-masked",
            ids=ids,
            message=f"The labels of {stops.masked:,} of {stops.labelled:,} examples leave out "
            f"{names(ids, vocabulary)}, so the model cannot learn to stop.",
            advice=advice,
        )
    if is_pad and not stops.labelled:
        return Finding(
            kind="stop-token-masked",
            severity="warning",
            ids=ids,
            message=f"Examples end with the pad token, {names(ids, vocabulary)}, so masking the "
            "padding by its id would keep the model from learning to stop.",
            advice=advice,
        )
    return None


def _ending_ids(survey: DataSurvey) -> list[int]:
    """The one that ends a turn comes first."""
    return sorted(survey.stops.stop_tokens, key=lambda token: token != survey.end_of_turn)

"""Writes a run's results, one row for each row of the embedding matrix."""

import csv
import io
import math
import re
from collections.abc import Iterator
from typing import BinaryIO

import orjson

from glitchprober.engine.escapes import visible
from glitchprober.engine.records.diagnosis import Diagnosis
from glitchprober.engine.records.vocabulary import Verdict
from glitchprober.engine.runs.results import Results

# What a spreadsheet would run as a formula, turn into a number, date or truth value, or trim.
_NOT_READ_AS_TEXT = re.compile(
    r"\s*([-=+@'#\uff0d\uff1d\uff0b\uff20]|[($€£.,]*\d|(true|false)\s*$)", re.IGNORECASE
)
NOT_EXAMINED = Diagnosis()


def records(results: Results) -> Iterator[dict[str, object]]:
    vocabulary = results.vocabulary
    names = [verdict.name for verdict in Verdict]
    columns = zip(
        results.verdicts.tolist(),
        results.tested.tolist(),
        results.failed.tolist(),
        results.undertrained.tolist(),
        vocabulary.unreachable.tolist(),
        results.probabilities.tolist(),
        results.score.astype(float).round(5).tolist(),
        strict=True,
    )
    for token, row in enumerate(columns):
        verdict, tested, failed, undertrained, unreachable, probability, score = row
        diagnosis = results.diagnoses.get(token, NOT_EXAMINED)
        yield {
            "id": token,
            "text": vocabulary.texts[token],
            "verdict": names[verdict],
            "failed": failed if tested else None,
            "undertrained": undertrained,
            "unreachable": unreachable,
            "reason": vocabulary.reasons.get(token),
            "reply": results.replies[token][0] if tested else None,
            "score": None if math.isnan(score) else score,
            "cause": diagnosis.cause,
            "probability": _rounded(probability),
            "text_probability": _rounded(diagnosis.text_probability),
            "role": " ".join(vocabulary.roles.get(token, ())) or None,
        }


def _rounded(probability: float | None) -> float | None:
    if probability is None or math.isnan(probability):
        return None
    return float(f"{probability:.4g}")


def write_jsonl(results: Results, file: BinaryIO) -> None:
    for record in records(results):
        line = orjson.dumps(record, option=orjson.OPT_APPEND_NEWLINE)
        file.write(terminal_safe_json(line))


def terminal_safe_json(data: bytes) -> bytes:
    """The same value, with the control characters that JSON allows raw written as escapes."""
    if data.isascii() and b"\x7f" not in data:
        return data
    unsafe = "[\x7f-\x9f\u061c\u200b-\u200f\u2028-\u202e\u2060-\u2069\ufeff]"
    return re.sub(unsafe, lambda match: f"\\u{ord(match[0]):04x}", data.decode()).encode()


def write_csv(results: Results, file: BinaryIO) -> None:
    text = io.TextIOWrapper(file, encoding="utf-8", newline="")
    writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC)  # so that a semicolon splits nothing
    for record in records(results):
        if record["id"] == 0:
            text.write(",".join(record) + "\r\n")
        writer.writerow(map(_cell, record.values()))
    text.detach()


def _cell(value: object) -> object:
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, str):
        shown = visible(value)
        return f"'{shown}" if _NOT_READ_AS_TEXT.match(shown) else shown
    return value

"""What `check` found, in words."""

from typing import TYPE_CHECKING

from glitchprober.engine.escapes import printable, quoted

if TYPE_CHECKING:
    from glitchprober.engine.data.check import Check
    from glitchprober.engine.data.search import Hit

REMARKS = {
    "token": "",
    "no-row": ", which has no embedding row and would crash training,",
    "marker": ", a marker within a message's text,",
}


def hit_line(hit: "Hit") -> str:
    place = printable(f"{hit.file}:{hit.line}:{f' {hit.field}:' if hit.field else ''}")
    return f"{place} {quoted(hit.text)} (id {hit.id}){REMARKS[hit.kind]} in {quoted(hit.context)}"


def check_totals(check: "Check") -> list[str]:
    read = _count(check.files, "file")
    if check.problems:
        read += f", and {_count(len(check.problems), 'problem')}"
    hits, tokens = _count(check.counts.total(), "hit"), _count(len(check.counts), "token")
    lines = [f"{hits} of {tokens} in {read}."]
    if unchecked := check.unchecked:
        lines.append(
            f"Not checked: {_count(unchecked.total(), 'token')} of the data, with "
            f"{_count(len(unchecked), 'different id')}, which the run has not tested."
        )
    counts = check.counts.most_common()
    return lines + [f"{n:>9,}  {quoted(check.texts[token])} (id {token})" for token, n in counts]


def _count(number: int, thing: str) -> str:
    return f"{number:,} {thing}{'' if number == 1 else 's'}"

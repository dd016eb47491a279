"""What `check` and `compare` found, in words and as JSON."""

from typing import TYPE_CHECKING

from glitchprober.engine.escapes import printable, quoted
from glitchprober.engine.records.vocabulary import Verdict
from glitchprober.engine.runs.comparison import Comparison, Pair
from glitchprober.engine.settings import TokenGroup
from glitchprober.gp_tui.text import phrases

if TYPE_CHECKING:
    from glitchprober.engine.data.search import Check, Hit

LISTED = 20  # tokens of each kind of change


def hit_line(hit: "Hit") -> str:
    place = printable(f"{hit.file}:{hit.line}:{f' {hit.field}:' if hit.field else ''}")
    return f"{place} {quoted(hit.text)} (id {hit.id}) in {quoted(hit.context)}"


def check_totals(check: "Check", texts: list[str], group: TokenGroup) -> list[str]:
    read = _count(check.files, "file")
    if check.problems:
        read += f", and {_count(len(check.problems), 'problem')}"
    hits, tokens = _count(check.counts.total(), "hit"), _count(len(check.counts), f"{group} token")
    lines = [f"{hits} of {tokens} in {read}."]
    return lines + [f"{n:>9,}  {quoted(texts[t])} (id {t})" for t, n in check.counts.most_common()]


def _count(number: int, thing: str) -> str:
    return f"{number:,} {thing}{'s' * (number != 1)}"


def comparison_notes(comparison: Comparison) -> list[str]:
    first, second = comparison.first.manifest, comparison.second.manifest
    notes = []
    if not comparison.same_vocabulary:
        notes.append("The vocabularies differ, so tokens are matched by their bytes.")
    if not comparison.same_probes:
        names = " against ".join(", ".join(p.name for p in m.probes) for m in (first, second))
        notes.append(f"The probes differ in name or wording ({names}), which changes verdicts too.")
    notes += [f"{m.model}:{phrases.caveat(m)}" for m in (first, second) if phrases.caveat(m)]
    return notes


def comparison_lines(comparison: Comparison, group: TokenGroup) -> list[str]:
    first, second = comparison.first, comparison.second
    lines = [
        printable(f"From {first.run.name} ({first.manifest.dtype})"),
        printable(f"to   {second.run.name} ({second.manifest.dtype})"),
        f"{comparison.compared:,} tokens were tested in both.",
        *map(printable, comparison_notes(comparison)),
        "",
        f"{'':<14}{'new':>8}{'gone':>8}{'unchanged':>11}{'near-ties':>11}",
    ]
    for name, found in comparison.changes.items():
        lines.append(
            f"{name:<14}{len(found.new):>8,}{len(found.gone):>8,}{len(found.unchanged):>11,}"
            f"{len(found.near_ties):>11,}"
        )
    found = comparison.changes[group]
    for title, ids in (
        ("New", [token for _, token in found.new]),
        ("Gone", [token for _, token in found.gone]),
        ("Near-ties, which rounding alone can flip", [token for _, token in found.near_ties]),
        ("Not tested in the first run", found.only_second),
    ):
        if ids:
            more = f" and {len(ids) - LISTED:,} more" * (len(ids) > LISTED)
            shown = " ".join(quoted(second.vocabulary.texts[token]) for token in ids[:LISTED])
            lines += ["", f"{title} ({group}): {shown}{more}"]
    return lines


def comparison_json(comparison: Comparison, group: TokenGroup) -> dict[str, object]:
    first, second, changes = comparison.first, comparison.second, comparison.changes[group]

    def tokens(pairs: list[Pair]) -> list[dict[str, object]]:
        return [
            {"id": b, "first_id": a, "text": second.vocabulary.texts[b]}
            | {"before": Verdict(first.verdicts[a]).name, "after": Verdict(second.verdicts[b]).name}
            for a, b in pairs
        ]

    return {
        "runs": [str(first.run.path), str(second.run.path)],
        "tokens": group,
        "compared": comparison.compared,
        "same_vocabulary": comparison.same_vocabulary,
        "same_probes": comparison.same_probes,
        **{
            name: tokens(getattr(changes, name))
            for name in ("new", "gone", "unchanged", "near_ties")
        },
        "only_second": [{"id": t, "text": second.vocabulary.texts[t]} for t in changes.only_second],
        "notes": comparison_notes(comparison),
    }

"""What `compare` found, in words and as JSON."""

from glitchprober.engine.escapes import printable, quoted
from glitchprober.engine.records.vocabulary import Verdict
from glitchprober.engine.runs.comparison import Comparison, Pair
from glitchprober.engine.settings import TokenGroup
from glitchprober.gp_tui.text import overview, phrases
from glitchprober.gp_tui.text.summary import finding_lines

LISTED = 20  # tokens of each kind of change


def comparison_notes(comparison: Comparison) -> list[str]:
    first, second = comparison.first.manifest, comparison.second.manifest
    notes = []
    if not comparison.same_vocabulary:
        notes.append("The vocabularies differ, so tokens are matched by their bytes.")
    if not comparison.same_probes:
        names = " against ".join(", ".join(p.name for p in m.probes) for m in (first, second))
        notes.append(f"The probes differ in name or wording ({names}), which changes verdicts too.")
    notes += [f"{m.model}:{phrases.caveat(m)}" for m in (first, second) if phrases.caveat(m)]
    if comparison.drift is None:
        notes.append(f"Drifted rows were not looked for. {comparison.why_no_drift}")
    return notes


def comparison_health(comparison: Comparison, group: TokenGroup) -> overview.Health:
    first, second = (run.manifest.model for run in (comparison.first, comparison.second))
    if found := overview.trouble(second, comparison.findings):
        return found
    changes = comparison.changes[group]
    start = f"From {overview.short_name(first)} to {overview.short_name(second)}"
    counts = (
        f"{len(changes.new):,} of {comparison.compared:,} compared tokens became {group}, "
        f"and {len(changes.gone):,} recovered"
    )
    mood: overview.Mood = "warning" if changes.new or comparison.findings else "sound"
    return overview.Health(mood, f"{start}, {counts}.")


def comparison_lines(comparison: Comparison, group: TokenGroup) -> list[str]:
    first, second = comparison.first, comparison.second
    lines = [
        comparison_health(comparison, group).sentence,
        *finding_lines(comparison.findings),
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
        (f"New ({group})", [token for _, token in found.new]),
        (f"Gone ({group})", [token for _, token in found.gone]),
        (f"Near-ties, which next to nothing can flip ({group})", [t for _, t in found.near_ties]),
        (f"Not tested in the first run ({group})", found.only_second),
        ("Drifted output rows", [row.id for row in comparison.drifted if row.side == "output"]),
        ("Drifted input rows", [row.id for row in comparison.drifted if row.side == "input"]),
    ):
        if ids:
            more = f" and {len(ids) - LISTED:,} more" * (len(ids) > LISTED)
            shown = " ".join(quoted(second.vocabulary.texts[token]) for token in ids[:LISTED])
            lines += ["", f"{title}: {shown}{more}"]
    if totals := comparison.by_script(group)[:LISTED]:
        lines += ["", "New or drifted, by script:"]
        lines += [
            f"{t.lost:>9,} of {t.tokens:<9,} {t.lost / t.tokens:>6.1%}  {t.script}" for t in totals
        ]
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
        "drifted": [row.model_dump() for row in comparison.drifted],
        "drift_measured": comparison.drift is not None,
        "scripts": [total.model_dump() for total in comparison.by_script(group)],
        "findings": [finding.model_dump() for finding in comparison.findings],
        "notes": comparison_notes(comparison),
    }

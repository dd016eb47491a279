"""What a report says, whatever its format. All text here is fit to show, and still needs that
format's own escaping."""

import re
import time
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from glitchprober.engine.escapes import printable, quoted, visible
from glitchprober.engine.records.diagnosis import Finding
from glitchprober.engine.records.vocabulary import Verdict
from glitchprober.engine.runs.comparison import Comparison
from glitchprober.engine.runs.fixes import finished_fixes
from glitchprober.engine.runs.folder import Run
from glitchprober.engine.runs.results import Results
from glitchprober.engine.settings import RESUME_SETTINGS, TokenGroup
from glitchprober.gp_tui.text import comparison as compared
from glitchprober.gp_tui.text import overview, phrases, summary, token_page
from glitchprober.gp_tui.text.scorecard import scorecard_lines

if TYPE_CHECKING:
    from glitchprober.engine.commands.doctor import DoctorReport

CODE = re.compile(r'(".*?"(?= \(id [0-9]))|`([^`]+)`')  # a finding's tokens, and commands
FRAGILE = "more tokens fail one probe, but are not shown to be broken"
METHOD = (
    "The model is asked to repeat each token. One that fails is tried in running text and in other "
    "probes, and is broken only if it comes back in none. The SVM is the GlitchProber paper's "
    "guess at which tokens fail."
)


class Token(NamedTuple):
    id: int
    text: str
    verdict: str
    flags: str
    probes: list[tuple[str, bool]]  # each reply, and whether it passed
    evidence: dict[str, str]


@dataclass(frozen=True)
class Report:
    """In the order in which it is read."""

    title: str
    facts: dict[str, str]
    health: overview.Health
    findings: list[Finding]
    steps: list[str]
    results: Results | None  # of which the tokens are
    groups: list[overview.Listing] = field(default_factory=list)
    scripts: str = ""
    fragile: list[int] = field(default_factory=list)
    gaps: list[str] = field(default_factory=list)  # what was not tested
    scorecards: list[str] = field(default_factory=list)
    method: list[str] = field(default_factory=list)


def of_scan(results: Results) -> Report:
    broken, order = results.broken_ids, results.worst_first()
    tally = phrases.tally(results.counts) + phrases.caveat(results.manifest)
    return Report(
        title="Token scan",
        facts=_facts(results),
        health=overview.health(results),
        findings=results.findings,
        steps=overview.next_steps(results),
        results=results,
        groups=overview.by_cause(results, broken),
        scripts=overview.by_script(results, broken),
        fragile=order[(results.failed & ~results.broken)[order]].tolist(),
        gaps=[*results.gaps, *([] if results.manifest.checkup else [summary.OLD_FORMAT])],
        scorecards=_scorecards(results),
        method=[f"Verdicts: {tally}.", *summary.method_lines(results)],
    )


def of_doctor(report: "DoctorReport") -> Report:
    results = Results(Run(report.run)) if report.run else None
    facts = {"model": printable(report.model), "date": _date(time.time())}
    named = {token for finding in report.findings for token in finding.ids}
    broken = [token for token in results.broken_ids if token in named] if results else []
    steps = (
        ["Follow the advice above, and run `glitchprober doctor` again."] if report.errors else []
    )
    return Report(
        title="Check before training",
        facts=(_facts(results) if results else {}) | facts,
        health=summary.doctor_health(report),
        findings=report.findings,
        steps=[*steps, "After training, scan both models, and run `glitchprober compare`."],
        results=results,
        groups=overview.by_cause(results, broken) if results else [],
        gaps=[*report.problems, *report.untested],
        method=summary.method_lines(results) if results else [],
    )


def of_comparison(comparison: Comparison, group: TokenGroup) -> Report:
    second, changes = comparison.second, comparison.changes[group]
    earlier = {f"earlier {name}": value for name, value in _facts(comparison.first).items()}
    new, broken = [token for _, token in changes.new], second.broken
    groups = overview.by_cause(second, [token for token in new if broken[token]])
    groups += [
        overview.Listing(name, meaning, list(dict.fromkeys(ids)))
        for name, meaning, ids in [
            (f"newly {group}", "but not broken", [t for t in new if not broken[t]]),
            ("drifted", "a moved row made it less likely", [r.id for r in comparison.drifted]),
            ("recovered", f"no longer {group}", [token for _, token in changes.gone]),
        ]
        if ids
    ]
    return Report(
        title="Comparison",
        facts=earlier | _facts(second),
        health=compared.comparison_health(comparison, group),
        findings=comparison.findings,
        steps=overview.next_steps(second) if comparison.has_worsened(group) else [],
        results=second,
        groups=groups,
        scripts=overview.by_script(second, [*new, *(row.id for row in comparison.drifted)]),
        gaps=compared.comparison_notes(comparison),
        method=[f"{comparison.compared:,} tokens were tested in both runs."],
    )


def tokens(results: Results, ids: list[int]) -> list[Token]:
    vocabulary, undertrained, broken = results.vocabulary, results.undertrained, results.broken
    flags = {"undertrained": undertrained, "unreachable": vocabulary.unreachable}
    found = []
    for token in ids:
        marks = [results.cause(token), *(name for name in flags if flags[name][token])]
        likeness = token_page.stored_likeness(results, token)
        found.append(
            Token(
                id=token,
                text=quoted(vocabulary.texts[token]),
                verdict=Verdict(results.verdicts[token]).name,
                flags=", ".join(filter(None, marks)),
                probes=[(quoted(reply), passed) for _, reply, passed in results.evidence(token)],
                evidence=token_page.evidence(results, token, likeness) if broken[token] else {},
            )
        )
    return found


def pieces(sentence: str) -> list[tuple[str, bool]]:
    """Each with whether it is code."""
    parts = CODE.split(printable(sentence))
    return [(part, place % 3 > 0) for place, part in enumerate(parts) if part]


def settings(results: Results) -> dict[str, str]:
    manifest = results.manifest
    values = manifest.settings.model_dump(exclude=RESUME_SETTINGS, exclude_none=True)
    values |= {"dtype": manifest.dtype, "key_layers": ", ".join(map(str, manifest.key_layers))}
    return {name.replace("_", " "): printable(str(value)) for name, value in values.items()}


def prompts(results: Results) -> list[tuple[str, str, str]]:
    """Each probe's name, and its text before and after the token."""

    def lines(text: str) -> str:
        return "\n".join(map(visible, text.split("\n")))

    probes = results.manifest.probes
    return [(printable(p.name), lines(p.head_text), lines(p.tail_text)) for p in probes]


def _facts(results: Results) -> dict[str, str]:
    manifest = results.manifest
    facts = {
        "model": manifest.model,
        "revision": manifest.revision,
        "date": _date(manifest.created),
    }
    return {name: printable(value) for name, value in facts.items()}


def _date(seconds: float) -> str:
    return time.strftime("%Y-%m-%d", time.localtime(seconds))


def _scorecards(results: Results) -> list[str]:
    cards = (
        scorecard_lines(card, results.vocabulary.texts) for _, card in finished_fixes(results.run)
    )
    return ["\n".join([title + phrases.caveat(results.manifest), *rest]) for title, *rest in cards]

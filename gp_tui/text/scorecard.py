"""A fix's scorecard in words."""

from collections import Counter
from statistics import fmean

from rich.cells import set_cell_size

from glitchprober.engine.escapes import printable, quoted
from glitchprober.engine.runs.scorecards import LeftAlone, Measures, Scorecard, TokenScore
from glitchprober.gp_tui.text.phrases import options, percent

EXAMPLES = 4
FURTHEST = 8  # tokens that are listed


def scorecard_lines(card: Scorecard, texts: list[str]) -> list[str]:
    total = len(card.patched) + len(card.left_alone)
    changed = card.settings.model_dump(exclude_defaults=True, exclude={"method", "tokens"})
    title = (
        f"{card.method}: {len(card.patched):,} of {total:,} {card.settings.tokens} tokens patched"
    )
    sections = [
        [f"{title} {options(changed)}"],
        _gate(card.tokens, texts),
        _pass_rates(card),
        _losses(card),
        _factors(card),
        _reasons("Left alone:", card.left_alone, texts),
        _reasons("Skipped:", card.skipped, texts),
    ]
    return [line for section in sections if section for line in (*section, "")][:-1]


def _gate(scores: list[TokenScore], texts: list[str]) -> list[str]:
    if not scores:
        return []
    lines = [
        f"{'on held-out contexts':<30}{'nats from teacher':>18}{'repeated':>15}{'intrusion':>12}",
        f"{'and prompts':<30}{'before':>10}{'after':>8}{'before':>9}{'after':>6}{'after':>12}",
    ]
    for teacher, count in Counter(score.teacher for score in scores).most_common():
        taught = [score for score in scores if score.teacher == teacher]
        before = _mean([score.before for score in taught if score.before])
        after = _mean([score.after for score in taught])
        lines.append(_gate_line(f"{count:,} taught by {teacher}", before, after))
    lines.append("Furthest from their teachers:" if len(scores) > FURTHEST else "Each token:")
    for score in sorted(scores, key=lambda score: -score.after.distance)[:FURTHEST]:
        name = f"{score.id:>7} {quoted(texts[score.id])}"
        lines.append(_gate_line(name, score.before, score.after))
    return lines


def _mean(measures: list[Measures]) -> Measures | None:
    if not measures:
        return None
    fields = Measures.model_fields
    return Measures(**{name: fmean(getattr(each, name) for each in measures) for name in fields})


def _gate_line(name: str, before: Measures | None, after: Measures | None) -> str:
    distances = [f"{each.distance:.3f}" if each else "-" for each in (before, after)]
    copied = [f"{each.copied:.0%}" if each else "-" for each in (before, after)]
    intrusion = f"{after.intrusion:.0e}" if after else "-"
    return (
        f"{set_cell_size(name, 30)}{distances[0]:>10}{distances[1]:>8}{copied[0]:>9}{copied[1]:>6}"
        f"{intrusion:>12}"
    )


def _pass_rates(card: Scorecard) -> list[str]:
    lines = []
    if card.held_out:
        lines += [
            "pass rate on      patched tokens   normal   with those left alone too",
            "held-out probe    before   after   tokens          all  under-trained",
        ]
    for rates in card.held_out:
        lines.append(
            f"{printable(rates.probe):<16}{percent(rates.before):>8}{percent(rates.after):>8}"
            f"{percent(rates.normal):>9}{percent(rates.after_all):>13}"
            f"{percent(rates.after_undertrained):>15}"
        )
    lines.append(
        f"The paper's repair rate: {percent(card.repair_rate)}. "
        f"Normal tokens broken: {percent(card.normal_broken)}."
    )
    return lines


def _losses(card: Scorecard) -> list[str]:
    lines = [f"{'loss on':<16}{'overall':>9}   right after a patched token"]
    for name, harm in card.harm_by_text.items():
        after = "none occurs"
        if harm.occurrences:
            after = f"{harm.after_patch_nats:+.3f} nats ({harm.occurrences} occurrences)"
        lines.append(f"{name:<16}{harm.loss_ratio - 1:>+9.3%}   {after}")
    return lines


def _factors(card: Scorecard) -> list[str]:
    if not card.parameters:
        return []
    factors = (f"{k} {v:.3g}" for k, v in card.parameters.items() if k.startswith(("al", "be")))
    return [
        f"Factors: {', '.join(factors)}.",
        f"The rates leave out the {len(card.calibration)} calibration tokens.",
    ]


def _reasons(title: str, entries: list[LeftAlone], texts: list[str]) -> list[str]:
    """Reasons that differ only in their figures are counted together."""
    kinds = {entry.id: entry.reason.partition(":")[0] for entry in entries}
    first = {kinds[entry.id]: entry.reason for entry in reversed(entries)}
    lines = [title] if kinds else []
    for kind, count in Counter(kinds.values()).most_common():
        tokens = [token for token in kinds if kinds[token] == kind]
        examples = " ".join(f"{quoted(texts[token])} #{token}" for token in tokens[:EXAMPLES])
        is_shared = sum(entry.reason == first[kind] for entry in entries) == count
        lines.append(f"{count:>6,}  {printable(first[kind] if is_shared else kind)}")
        lines.append(f"{'':>8}{examples}{' and more' if count > EXAMPLES else ''}")
    return lines

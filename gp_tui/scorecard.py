"""A fix's scorecard in words."""

from collections import Counter

from engine.escapes import printable, quoted
from engine.runs.fixes import Scorecard
from gp_tui.phrases import options, percent

EXAMPLES = 4


def scorecard_lines(card: Scorecard, texts: list[str]) -> list[str]:
    total = len(card.patched) + len(card.left_alone)
    changed = card.settings.model_dump(exclude_defaults=True, exclude={"method", "tokens"})
    lines = [
        f"{card.method}: {len(card.patched):,} of {total:,} {card.settings.tokens} tokens patched "
        + options(changed),
        "",
        "pass rate on      patched tokens   normal   with those left alone too",
        "held-out probe    before   after   tokens          all  under-trained",
    ]
    for rates in card.held_out:
        lines.append(
            f"{printable(rates.probe):<16}{percent(rates.before):>8}{percent(rates.after):>8}"
            f"{percent(rates.normal):>9}{percent(rates.after_all):>13}"
            f"{percent(rates.after_undertrained):>15}"
        )
    lines += [
        f"The paper's repair rate: {percent(card.repair_rate)}. "
        f"Normal tokens broken: {percent(card.normal_broken)}.",
        "",
        f"{'loss on':<16}{'overall':>9}   right after a patched token",
    ]
    for name, harm in card.harm_by_text.items():
        after = f"{harm.after_patch_nats:+.3f} nats ({harm.occurrences} occurrences)"
        after = after if harm.occurrences else "none occurs"
        lines.append(f"{name:<16}{harm.loss_ratio - 1:>+9.3%}   {after}")
    if card.parameters:
        factors = (f"{k} {v:.3g}" for k, v in card.parameters.items() if k.startswith(("al", "be")))
        lines += ["", f"Factors: {', '.join(factors)}."]
        lines.append(f"The rates leave out the {len(card.calibration)} calibration tokens.")
    return lines + _left_alone(card, texts)


def _left_alone(card: Scorecard, texts: list[str]) -> list[str]:
    kinds = {entry.id: entry.reason.partition(":")[0] for entry in card.left_alone}
    lines = ["", "Left alone:"] if kinds else []
    for kind, count in Counter(kinds.values()).most_common():
        examples = [quoted(texts[token]) for token in kinds if kinds[token] == kind][:EXAMPLES]
        lines.append(f"{count:>6,}  {printable(kind)}, such as {' '.join(examples)}")
    return lines

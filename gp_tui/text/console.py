"""What the console says about a question, apart from the two replies."""

from glitchprober.engine.escapes import printable, quoted, visible
from glitchprober.engine.records.console import Answer, Side
from glitchprober.engine.records.vocabulary import Verdict
from glitchprober.engine.runs.results import Results
from glitchprober.gp_tui.text import token_page
from glitchprober.gp_tui.text.phrases import counted

DIFFERENCE = "▸"
ONLY_HERE = "That holds for these weights: another model with this tokenizer may have it broken."
MODES = {"continued": "The model goes on from it.", "answered": "The model answers it."}


def answer_lines(answer: Answer, results: Results) -> list[str]:
    texts = results.vocabulary.texts
    if answer.mode != "probed":
        lines = _sentence(answer, results)
    elif len(answer.ids) == 1:
        lines = _token(answer, results)
    else:
        labels = " ".join(_label(results, token) for token in answer.ids)
        lines = [f"{len(answer.ids)} tokens: {labels}"]
    if answer.nearest:
        entries = "  ".join(f"{_label(results, token)} #{token}" for token in answer.nearest)
        lines.append(f"Nearest entries: {entries}")
    for token, reason in answer.left_alone.items():
        lines.append(f"{quoted(texts[token])} is left alone ({printable(reason)}).")
    for token in answer.outdated:
        lines.append(f"The patch of {quoted(texts[token])} is from version 0.1.0. Run `fix` again.")
    return lines


def split_at_difference(reply: str, other: str) -> tuple[str, str]:
    """What the two have in common, and the rest. One that is only behind does not differ."""
    pairs = enumerate(zip(reply, other, strict=False))
    place = next((place for place, (one, two) in pairs if one != two), len(reply))
    return reply[:place], reply[place:]


def ending(side: Side) -> str:
    return " […]" if side.is_cut else ""


def _label(results: Results, token: int) -> str:
    text = quoted(results.vocabulary.texts[token])
    return f"{text}[{Verdict(results.verdicts[token]).name}]" if results.failed[token] else text


def _token(answer: Answer, results: Results) -> list[str]:
    [token] = answer.ids
    standing = token_page.verdict_sentence(results, token)
    if results.verdicts[token] == Verdict.unchecked and answer.original.passed:
        standing += " It is repeated here."
    if answer.patched:
        standing += " It is patched on the right."
    lines = [f"{quoted(answer.text)}, id {token}. {standing}"]
    if not results.broken[token]:
        found = token_page.evidence(results, token, None)
        lines += [found[heading] for heading in ("Probability", "Its rows") if heading in found]
    if results.verdicts[token] == Verdict.normal and not results.broken[token]:
        lines.append(ONLY_HERE)
    return lines


def _sentence(answer: Answer, results: Results) -> list[str]:
    texts, is_broken = results.vocabulary.texts, results.broken
    broken = [token for token in dict.fromkeys(answer.ids) if is_broken[token]]
    marked, rest = "", answer.text
    for token in answer.ids:
        if is_broken[token] and texts[token] and texts[token] in rest:
            before, _, rest = rest.partition(texts[token])
            marked += f"{visible(before)}«{visible(texts[token])}»"
    count = f"{counted(len(broken), 'broken token')}, marked «so»"
    if not broken:
        is_scanned = (results.verdicts[answer.ids] != Verdict.unchecked).all()
        count = "no broken token" if is_scanned else "tokens that have not been scanned"
    return [marked + visible(rest), f"It has {count}. {MODES[answer.mode]}"]

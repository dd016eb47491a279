"""What a report says, whatever its format. All text here is fit to show, and still needs that
format's own escaping."""

from glitchprober.engine.escapes import printable, quoted, visible
from glitchprober.engine.records.vocabulary import Verdict
from glitchprober.engine.runs.fixes import finished_fixes
from glitchprober.engine.runs.results import Results
from glitchprober.engine.settings import EXECUTION_SETTINGS
from glitchprober.gp_tui.text import phrases
from glitchprober.gp_tui.text.scorecard import scorecard_lines

# id, text, verdict, flags, and for each probe that it was put to: the reply, and whether it passed
Token = tuple[int, str, str, str, list[tuple[str, bool]]]


def bad_tokens(results: Results) -> list[Token]:
    """Those that failed or are broken, worst first."""
    order, vocabulary = results.worst_first(), results.vocabulary
    flags = {"undertrained": results.undertrained, "unreachable": vocabulary.unreachable}
    listed = results.group("failed") | results.broken
    tokens = []
    for token in order[listed[order]].tolist():
        marks = [results.cause(token), *(name for name in flags if flags[name][token])]
        verdict = Verdict(results.verdicts[token]).name
        evidence = [(quoted(reply), passed) for _, reply, passed in results.evidence(token)]
        text, about = quoted(vocabulary.texts[token]), ", ".join(filter(None, marks))
        tokens.append((token, text, verdict, about, evidence))
    return tokens


def meanings(results: Results) -> dict[str, str]:
    """Of the words in the table of tokens."""
    counts = results.cause_counts
    causes = {str(cause): text for cause, text in phrases.CAUSE_MEANINGS.items() if counts[cause]}
    undertrained = {"undertrained": "glitch or control tokens whose embedding looks untrained"}
    return causes | undertrained | phrases.verdict_meanings(results.manifest)


def settings(results: Results) -> dict[str, str]:
    manifest = results.manifest
    values = {"model": manifest.model, "revision": manifest.revision}
    values |= manifest.settings.model_dump(exclude=EXECUTION_SETTINGS, exclude_none=True)
    values |= {"dtype": manifest.dtype, "key_layers": ", ".join(map(str, manifest.key_layers))}
    return {name.replace("_", " "): printable(str(value)) for name, value in values.items()}


def prompts(results: Results) -> list[tuple[str, str, str]]:
    """Each probe's name, and its text before and after the token."""

    def lines(text: str) -> str:
        return "\n".join(map(visible, text.split("\n")))

    probes = results.manifest.probes
    return [(printable(p.name), lines(p.head_text), lines(p.tail_text)) for p in probes]


def scorecards(results: Results) -> list[str]:
    cards = (
        scorecard_lines(card, results.vocabulary.texts) for _, card in finished_fixes(results.run)
    )
    return ["\n".join([title + phrases.caveat(results.manifest), *rest]) for title, *rest in cards]

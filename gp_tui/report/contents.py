"""What a report says, whatever its format. All text here is fit to show, and still needs that
format's own escaping."""

from engine.escapes import printable, quoted, visible
from engine.runs.fixes import finished_fixes
from engine.runs.results import Results
from engine.settings import EXECUTION_SETTINGS
from engine.vocabulary import Verdict
from gp_tui import phrases
from gp_tui.scorecard import scorecard_lines

# id, text, verdict, flags, and for each probe that it was put to: the reply, and whether it passed
Token = tuple[int, str, str, str, list[tuple[str, bool]]]


def bad_tokens(results: Results) -> list[Token]:
    """Those that failed or look untrained, worst first."""
    order, undertrained, vocabulary = (
        results.worst_first(),
        results.undertrained,
        results.vocabulary,
    )
    flags = {"undertrained": undertrained, "unreachable": vocabulary.unreachable}
    names = [verdict.name for verdict in Verdict]
    return [
        (
            token,
            quoted(vocabulary.texts[token]),
            names[results.verdicts[token]],
            ", ".join(name for name, flagged in flags.items() if flagged[token]),
            [(quoted(reply), passed) for _, reply, passed in results.evidence(token)],
        )
        for token in order[results.group("failed")[order]].tolist()
    ]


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

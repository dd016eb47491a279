"""The Markdown report. Whatever comes from a model or a file stands in code, so it stays text."""

import re
from typing import BinaryIO

from glitchprober.engine.runs.results import Results
from glitchprober.gp_tui.report import contents
from glitchprober.gp_tui.text.summary import summary_lines


def write_markdown(results: Results, file: BinaryIO) -> None:
    settings, prompts = contents.settings(results), contents.prompts(results)
    parts = [
        f"# Glitch tokens of {_span(settings['model'])}",
        _block("\n".join(summary_lines(results))),
        "\n".join(f"- `{word}`: {text}" for word, text in contents.meanings(results).items()),
    ]
    if cards := contents.scorecards(results):
        parts += ["## Repair", *map(_block, cards)]
    rows = [[name, _cell(value)] for name, value in settings.items()]
    parts += ["## Settings", _table(["setting", "value"], rows), "## Probes"]
    for name, before, after in prompts:
        parts += [_span(name), _block(f"{before}{{token}}{after}")]
    rows = [
        [str(token), _cell(text), verdict, flags]
        + [f"{'pass' if passed else 'fail'} {_cell(reply)}" for reply, passed in evidence]
        + [""] * (len(prompts) - len(evidence))
        for token, text, verdict, flags, evidence in contents.bad_tokens(results)
    ]
    headings = ["id", "token", "verdict", "flags", *(_cell(name) for name, _, _ in prompts)]
    parts += ["## Tokens, worst first", _table(headings, rows) if rows else "None failed."]
    file.write(("\n\n".join(parts) + "\n").encode())


def _table(headings: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [headings, ["---"] * len(headings), *rows])


def _fence(text: str, shortest: int) -> str:
    return "`" * max([shortest, *(len(run) + 1 for run in re.findall("`+", text))])


def _span(text: str) -> str:
    fence, gap = _fence(text, 1), " " * ("`" in text)
    return f"{fence}{gap}{text}{gap}{fence}"


def _cell(text: str) -> str:
    return _span(text).replace("|", "\\|")


def _block(text: str) -> str:
    return f"{_fence(text, 3)}text\n{text}\n{_fence(text, 3)}"

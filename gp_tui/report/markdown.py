"""The Markdown report. Whatever comes from a model or a file is code or is escaped."""

import re
from typing import BinaryIO

from glitchprober.engine.runs.results import Results
from glitchprober.gp_tui.report import contents

MARKUP = re.compile(r"[][\\`*_<>&#~$@|]|^[-+=]|(?<=www)\.|:(?=//)")


def write_markdown(report: contents.Report, file: BinaryIO) -> None:
    facts = " · ".join(f"{name} {_span(value)}" for name, value in report.facts.items())
    parts = [f"# {report.title}", f"**{_prose(report.health.sentence)}**", facts]
    if report.findings:
        items = (
            f"- **{finding.severity.title()}:** {_prose(finding.message)}\\\n"
            f"  {_prose(finding.advice)}"
            for finding in report.findings
        )
        parts += ["## Findings", "\n".join(items)]
    parts += _list("Next steps", report.steps)
    if report.results:
        parts += _tokens(report, report.results)
    parts += _list("Not tested", report.gaps)
    if report.scorecards:
        parts += ["## Repair", *map(_block, report.scorecards)]
    parts += _list("Method", [contents.METHOD, *report.method])
    if report.results:
        rows = [[name, _cell(value)] for name, value in contents.settings(report.results).items()]
        parts.append(_table(["setting", "value"], rows))
        for name, before, after in contents.prompts(report.results):
            parts += [f"Probe {_span(name)}", _block(f"{before}{{token}}{after}")]
    file.write(("\n\n".join(parts) + "\n").encode())


def _tokens(report: contents.Report, results: Results) -> list[str]:
    def table(ids: list[int]) -> str:
        rows = [
            [str(token.id), _cell(token.text), ", ".join(_said(*probe) for probe in token.probes)]
            for token in contents.tokens(results, ids)
        ]
        return _table(["id", "token", "asked to repeat it, the model says"], rows)

    parts = ["## Tokens"] if report.groups or report.fragile else []
    if report.scripts:
        parts.append(f"By script: {report.scripts}.")
    for group in report.groups:
        parts += [f"### {len(group.ids):,} {group.name}: {group.meaning}", table(group.ids)]
    if report.fragile:
        summary = f"<summary>{len(report.fragile):,} {contents.FRAGILE}</summary>"
        parts += [f"<details>{summary}", table(report.fragile), "</details>"]
    return parts


def _said(reply: str, passed: bool) -> str:
    return f"{_cell(reply)} (right)" if passed else _cell(reply)


def _list(title: str, sentences: list[str]) -> list[str]:
    return [f"## {title}", "\n".join(f"- {_prose(s)}" for s in sentences)] if sentences else []


def _prose(sentence: str) -> str:
    return "".join(
        _span(text) if is_code else MARKUP.sub(r"\\\g<0>", text)
        for text, is_code in contents.pieces(sentence)
    )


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

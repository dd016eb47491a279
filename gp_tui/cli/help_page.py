"""A command's --help: examples first, and its options in groups."""

from typing import Any

from typer.core import TyperCommand

EXAMPLES = {
    "open": ["openai-community/gpt2"],
    "scan": [
        "scan openai-community/gpt2",
        "scan model.Q4_K_M.gguf",
        "scan Qwen/Qwen3-8B --server http://localhost:8000",
    ],
    "doctor": ["doctor ./my-model train.jsonl -o report.html"],
    "resume": ["resume gpt2"],
    "stop": ["stop gpt2"],
    "fix": ["fix gpt2 --save gpt2-fixed", "fix ./tuned --from ./base --save restored"],
    "try": ["try gpt2 --id 3000", "try gpt2 'Any sentence of your own'"],
    "runs": ["runs --json"],
    "export": ["export gpt2 -o report.html", "export gpt2 --format logit-bias -o ban.json"],
    "check": ["check gpt2 data/ more.jsonl.gz"],
    "compare": ["compare ./base ./tuned -o report.md"],
    "study": ["study gpt2 -o figures"],
    "evaluate": ["evaluate openai-community/gpt2 --tables 1-3"],
    "delete": ["delete gpt2"],
}


class GroupedCommand(TyperCommand):
    """Typer groups options only in its boxed help, which is slow and cramped at 80 columns."""

    def format_options(self, ctx: Any, formatter: Any) -> None:
        with formatter.section("Examples"):
            for example in EXAMPLES[str(self.name)]:
                formatter.write(f"  glitchprober {example}\n")
        groups: dict[str, list[tuple[str, str]]] = {"Arguments": [], "Options": []}
        for parameter in self.get_params(ctx):
            plain = "Arguments" if parameter.param_type_name == "argument" else "Options"
            if record := parameter.get_help_record(ctx):
                group = getattr(parameter, "rich_help_panel", None) or plain
                groups.setdefault(group, []).append(record)
        for title, records in groups.items():
            if records:
                with formatter.section(title):
                    formatter.write_dl(records)

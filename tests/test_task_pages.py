"""Runs the task pages' commands as they are written, with the tiny model under each name."""

import re
import shlex
import shutil
from itertools import pairwise
from pathlib import Path

import pytest

from tests.engine.backends.completions import Completions
from tests.helpers import EMBEDDINGS, GPT2, SMOL, change_weights
from tests.llama_cpp import convert

DOCS = Path(__file__).parents[1] / "docs"
PAGES = ["find-and-fix", "before-fine-tuning", "after-fine-tuning", "serving", "remote"]

pytestmark = pytest.mark.usefixtures("small_scorecard")


@pytest.fixture(autouse=True)
def stand_ins(copier, own_copier, wiped_token, tmp_path, monkeypatch):
    """A folder comes before a Hugging Face name."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("glitchprober.engine.probes.control.WORDS", 20)
    shutil.copytree(copier.folder, SMOL)
    shutil.copytree(own_copier, "tuned")
    change_weights(own_copier, lambda weights: weights[EMBEDDINGS][copier.untrained].mul_(20))
    shutil.copytree(own_copier, GPT2)
    convert(own_copier, Path("model.gguf"), "Q8_0")
    Path("train.jsonl").write_text('{"text": "the woman"}\n')


@pytest.mark.parametrize("page", PAGES)
def test_a_pages_commands_run(cli, copier, page):
    commands = re.findall(r"^\$ glitchprober (.*)", (DOCS / f"{page}.md").read_text(), re.MULTILINE)
    assert commands
    with Completions(copier.folder) as server:
        for command in commands:
            arguments = shlex.split(command.replace("http://localhost:8080", server.url))
            result = cli(*arguments)
            assert result.code in (
                (0, 1) if arguments[0] in ("doctor", "check", "compare") else [0]
            )
            written = [after for flag, after in pairwise(arguments) if flag in ("-o", "--save")]
            assert all(Path(name).exists() for name in written), result.err


def test_the_python_pages_example_runs(capsys):
    example = re.search(r"```python\n(.*?)```", (DOCS / "python.md").read_text(), re.DOTALL)[1]
    exec(example, {})
    assert "' woman', 'unreadable'" in capsys.readouterr().out
    assert Path("gpt2-fixed/model.safetensors").exists()

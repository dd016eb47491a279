"""The package as others install it, outside this checkout."""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
SOURCES = {"api": "", "engine": "engine", "gp_tui": "gp_tui", "profiles": "profiles"}
PIP = [sys.executable, "-m", "pip", "--quiet"]
SCRIPT = """
import sys, torch, engine, profiles, glitchprober
from transformers import AutoModelForCausalLM, AutoTokenizer

assert engine.MINE and profiles.MINE and glitchprober.__file__.startswith(sys.prefix)
model = AutoModelForCausalLM.from_pretrained(sys.argv[1])
tokenizer = AutoTokenizer.from_pretrained(sys.argv[1])
result = glitchprober.scan(model, tokenizer=tokenizer, ids=[int(sys.argv[2])])
print(glitchprober.fix(result).patched)

ids = torch.tensor([tokenizer.encode("the way of a woman")])
optimizer = torch.optim.SGD(model.parameters(), 1e-4)
before = model(ids, labels=ids).loss
before.backward()
assert all(weight.grad.any() for weight in model.parameters())
optimizer.step()
assert model(ids, labels=ids).loss < before
"""


@pytest.fixture
def environment(tmp_path):
    """Installed from a git URL, by way of a wheel. It borrows the libraries, but does not see
    this checkout."""
    clone, folder = tmp_path / "clone", tmp_path / "environment"
    for name in SOURCES:
        shutil.copytree(ROOT / name, clone / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, clone)
    git = ["git", "-C", clone, "-c", "user.name=test", "-c", "user.email=test@localhost"]
    for arguments in (["init"], ["add", "."], ["commit", "-m", "all"]):
        subprocess.run([*git, *arguments], check=True, capture_output=True)
    build = ["wheel", "--no-deps", "--no-build-isolation", "--wheel-dir", tmp_path]
    subprocess.run([*PIP, *build, f"git+{clone.as_uri()}"], check=True)
    venv.create(folder, symlinks=True)
    install = ["--python", folder, "install", "--no-deps", "--no-compile", "--ignore-installed"]
    subprocess.run([*PIP, *install, *tmp_path.glob("*.whl")], check=True)
    return folder


def test_it_works_beside_a_scripts_own_engine_and_profiles(
    environment, own_copier, wiped_token, tmp_path
):
    [packages] = environment.glob("lib/*/site-packages")
    assert [p.name for p in packages.iterdir() if p.suffix != ".dist-info"] == ["glitchprober"]
    for name, place in SOURCES.items():
        for file in (tmp_path / "clone" / name).rglob("*.*"):
            inside = file.relative_to(tmp_path / "clone" / name)
            assert (packages / "glitchprober" / place / inside).is_file()
    (packages / "libraries.pth").write_text(sysconfig.get_path("purelib"))
    for name in ("engine.py", "profiles.py"):
        (tmp_path / name).write_text("MINE = True")
    (tmp_path / "train.py").write_text(SCRIPT)

    def run(program, *arguments, **variables):
        line = [environment / "bin" / program, *map(str, arguments)]
        return subprocess.check_output(line, cwd=tmp_path, env=os.environ | variables, text=True)

    assert run("python", "train.py", own_copier, wiped_token) == f"[{wiped_token}]\n"
    assert "woman" in run("glitchprober", "export", "in-memory:own-copier", "--format", "html")
    [wheel] = tmp_path.glob("*.whl")
    assert run("glitchprober", "--version").split() == ["glitchprober", wheel.name.split("-")[1]]
    asked = {"COMP_WORDS": "glitchprober comp", "COMP_CWORD": "1"}
    assert run("glitchprober", _GLITCHPROBER_COMPLETE="complete_bash", **asked).split() == [
        "compare"
    ]

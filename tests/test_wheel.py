import json
import os
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_the_wheel_is_whole_and_scans_beside_an_unrelated_engine(copier, tmp_path):
    pip = [sys.executable, "-m", "pip", "--quiet"]
    build = ["wheel", "--no-deps", "--no-build-isolation", "--wheel-dir", tmp_path, ROOT]
    subprocess.run([*pip, *build], check=True)
    [wheel] = tmp_path.glob("*.whl")
    files = (
        file for name in ("engine", "gp_tui", "profiles") for file in (ROOT / name).rglob("*.*")
    )
    wanted = {file.relative_to(ROOT).as_posix() for file in files if file.suffix != ".pyc"}
    assert wanted <= set(zipfile.ZipFile(wheel).namelist())

    # A new environment that borrows the libraries, but does not see this checkout.
    venv.create(folder := tmp_path / "environment", symlinks=True)
    subprocess.run([*pip, "--python", folder, "install", "--no-deps", wheel], check=True)
    [packages] = folder.glob("lib/*/site-packages")
    (packages / "libraries.pth").write_text(sysconfig.get_path("purelib"))
    for name in ("engine.py", "profiles.py"):
        (tmp_path / name).write_text("raise SystemExit('not this one')")

    def command(*arguments, **variables):
        line = [folder / "bin" / "glitchprober", *arguments]
        return subprocess.check_output(line, cwd=tmp_path, env=os.environ | variables, text=True)

    assert json.loads(command("scan", copier.folder, "--json"))["counts"]["glitch"] == 8
    assert "zorblax" in command("export", copier.folder, "--format", "html")
    assert command("--version").split() == ["glitchprober", wheel.name.split("-")[1]]
    asked = {"COMP_WORDS": "glitchprober comp", "COMP_CWORD": "1"}
    assert command(_GLITCHPROBER_COMPLETE="complete_bash", **asked).split() == ["compare"]

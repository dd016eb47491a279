"""Sets up .venv in this clone, then runs the app or the tests. It needs only Python.

python3 bootstrap.py app [MODEL] [OPTIONS]
python3 bootstrap.py test [PYTEST OPTIONS]
"""

import glob
import hashlib
import os
import re
import shutil
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
VENV = ROOT / ".venv"
BIN = VENV / ("Scripts" if os.name == "nt" else "bin")
SOURCES = ("api", "engine", "gp_tui", "profiles")
CONSTRAINTS = ROOT / "constraints.txt"
PIP = [str(BIN / "python"), "-m", "pip", "install", "--disable-pip-version-check"]


def install_cpu_torch() -> None:
    """On Linux the usual torch wheel brings several GB of CUDA libraries."""
    [pin] = re.findall(r"^torch==\S+", CONSTRAINTS.read_text(), re.MULTILINE)
    print(f"No NVIDIA GPU here: installing {pin} for the CPU.", file=sys.stderr)
    if subprocess.run([*PIP, f"{pin}+cpu"], capture_output=True).returncode:
        # pip's own indexes lack that build. uv knows where PyTorch publishes it.
        subprocess.run([*PIP, "uv"], check=True, stdout=sys.stderr)
        uv = [str(BIN / "uv"), "pip", "install", "--python", str(BIN / "python")]
        subprocess.run([*uv, "--torch-backend", "cpu", pin], check=True, stdout=sys.stderr)


def set_up(extras: str) -> None:
    recipe = (ROOT / "pyproject.toml").read_bytes() + CONSTRAINTS.read_bytes() + bytes(ROOT)
    # An editable install links each file under `glitchprober`, so a new file needs another.
    files = [file for name in SOURCES for file in sorted((ROOT / name).rglob("*.*"))]
    recipe += b"".join(bytes(file) for file in files if file.suffix != ".pyc")
    stamp = VENV / f"ready{extras}-{hashlib.sha256(recipe).hexdigest()[:12]}"
    if stamp.exists() and any(ROOT.glob("build/__editable__*")):
        return
    if not shutil.which("pip", path=BIN):
        venv.create(VENV, with_pip=True, symlinks=os.name != "nt")
    if sys.platform == "linux" and not shutil.which("nvidia-smi"):
        install_cpu_torch()
    project = ["--constraint", CONSTRAINTS.name, "--editable", f".{extras}"]
    project += ["--config-settings", "editable_mode=strict"]  # which type checkers can follow
    subprocess.run([*PIP, *project], check=True, cwd=ROOT, stdout=sys.stderr)
    for older in VENV.glob(f"ready{glob.escape(extras)}-*"):
        older.unlink()
    stamp.touch()


def main() -> None:
    command, *arguments = sys.argv[1:] or [""]
    if command not in ("app", "test"):
        sys.exit(__doc__)
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit("GlitchProber needs Python 3.11 or later.")
    try:
        set_up("[dev]" if command == "test" else "")
    except subprocess.CalledProcessError:
        sys.exit("Set-up failed for the reason above. The same command tries again.")
    if command == "test":
        os.chdir(ROOT)
    program = [str(BIN / ("pytest" if command == "test" else "glitchprober")), *arguments]
    if os.name == "nt":
        sys.exit(subprocess.call(program))
    os.execv(program[0], program)  # so that signals reach the program itself


if __name__ == "__main__":
    main()

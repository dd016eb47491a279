"""Times the smallest jobs as whole commands, beside a script that only loads the model.

.venv/bin/python -m benchmarks.small_jobs [MODEL] [--token ID]
"""

import argparse
import os
import subprocess
import sys
import tempfile

from benchmarks.baselines import timed
from benchmarks.commands import measure
from tests.helpers import GPT2

LOADING = """import sys, transformers
transformers.AutoTokenizer.from_pretrained(sys.argv[1])
transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1])"""


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", nargs="?", default=GPT2)
    parser.add_argument("--token", type=int, default=42089, help="a broken one")
    arguments = parser.parse_args()
    model, token = arguments.model, arguments.token
    script = [sys.executable, "-c", LOADING, model]
    loading = min(timed(lambda: subprocess.run(script, capture_output=True)) for _ in range(2))
    print(f"loading: {loading:.1f} s")
    with tempfile.TemporaryDirectory() as home:
        os.environ["GLITCHPROBER_HOME"] = home
        for name, command in {
            "first scan, of a broken token": ("scan", model, "--ids", token),
            "fix of that token": ("fix", model),
            "try, after that": ("try", model, "--id", token),
            "next scan, of ten other tokens": ("scan", model, "--ids", "3000-3009"),
            "doctor, after that": ("doctor", model),
        }.items():
            done = measure(*command)
            ratio, peak = done.seconds / loading, done.peak / 1e9
            print(f"{name}: {done.seconds:.1f} s, {ratio:.1f}×, {peak:.1f} GB", flush=True)


if __name__ == "__main__":
    main()

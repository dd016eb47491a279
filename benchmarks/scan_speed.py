"""Times the scan beside batched `generate`, on the same probe, dtype and threads.

    .venv/bin/python -m benchmarks.scan_speed [MODEL...] [--probes echo paper authors]

The scan is the installed command, timed by its own `seconds.scan`: everything but imports and
loading the weights. `generate` gets a random sample of the same tokens at several batch sizes,
and its best rate counts.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import torch

from engine.runs.folder import Run
from engine.runs.results import Results
from tests.reference import Reference

MIB = 1 << 20


def run_scan(model, probe, options):
    """The scan's summary, its results, and its peak memory."""
    command = [Path(sys.executable).with_name("glitchprober"), "scan", model, "--json"]
    command += ["--probe", probe, "--skip-control", "--fresh", *options]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        watched, peak = psutil.Process(process.pid), 0
        while process.poll() is None:  # a child's own figure would start from this process's
            peak = max(peak, watched.memory_info().rss)
            time.sleep(0.05)
        summary = json.loads(process.stdout.read())
    return summary, Results(Run(Path(summary["run"]))), peak


def generate_rate(reference, probe, ids, batch_size):
    sample = random.Random(batch_size).sample(ids, min(batch_size, len(ids)))
    started = time.perf_counter()
    reference.failed(probe, sample, batch_size)
    return len(sample) / (time.perf_counter() - started)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="*", default=["HuggingFaceTB/SmolLM2-135M-Instruct"])
    parser.add_argument("--probes", nargs="+", default=["echo", "paper", "authors"])
    parser.add_argument("--batch-sizes", nargs="+", type=int, default=[32, 64, 128, 256])
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--tokens", type=int, help="scan a random sample; default: all tokens")
    arguments = parser.parse_args()
    home = tempfile.TemporaryDirectory()
    os.environ.setdefault("GLITCHPROBER_HOME", home.name)

    print(f"{arguments.device}, {torch.get_num_threads()} threads, torch {torch.__version__}\n")
    print("| model | probe | tokens | scan, s | tokens/s | `generate`, tokens/s (batch) | ratio "
          "| RAM above the weights, MiB |\n|" + "---|" * 8)  # fmt: skip
    for model in arguments.models:
        reference = Reference(model, attention=None)
        options = ["--device", arguments.device]
        if arguments.tokens:
            ids = random.Random(0).sample(range(len(reference.tokenizer)), arguments.tokens)
            options += ["--ids", ",".join(map(str, ids))]
        for probe in arguments.probes:
            summary, results, peak = run_scan(model, probe, options)
            reference.model.to(arguments.device, getattr(torch, results.manifest.dtype))
            ids, seconds = results.tested.nonzero()[0].tolist(), summary["seconds"]["scan"]
            generate_rate(reference, summary["probe"], ids, 2)  # warm-up
            best, batch = max(
                (generate_rate(reference, summary["probe"], ids, size), size)
                for size in arguments.batch_sizes
            )
            reference.model.cpu()
            weights = reference.model.get_memory_footprint() if arguments.device == "cpu" else 0
            rate = len(ids) / seconds
            print(
                f"| {model} | {probe} | {len(ids):,} | {seconds:.0f} | {rate:.0f} "
                f"| {best:.1f} ({batch}) | {rate / best:.1f}× | {(peak - weights) / MIB:,.0f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()

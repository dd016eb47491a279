"""Times the scan beside its peers, on the same probe, dtype and threads.

    .venv/bin/python -m benchmarks.scan_speed [MODEL...] [--probes echo paper authors]

The scan is the installed command, timed by its own `seconds.scan`: everything but imports and
loading the weights. Each peer gets a random sample of the same tokens.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from transformers import AutoConfig

from benchmarks import baselines
from benchmarks.commands import measure
from benchmarks.serving import bare_client
from glitchprober.engine.runs.folder import Run
from glitchprober.engine.runs.results import Results
from tests.helpers import load
from tests.llama_cpp import LlamaServer, convert
from tests.reference import Reference

MIB = 1 << 20


def run_scan(model, probe, options):
    """The scan's summary, its results, and its peak memory."""
    options = ["--probe", probe, "--fresh", *options, *["--skip-control"] * (probe != "echo")]
    done = measure("scan", model, "--json", *options)
    summary = json.loads(done.out)
    return summary, Results(Run(Path(summary["run"]))), done.peak


def vllm_rates(python, manifest, ids):
    probe, on_cpu = manifest.probe, not torch.cuda.is_available()
    task = {"model": manifest.model, "dtype": manifest.dtype, "lengths": [probe.max_new_tokens, 1]}
    task |= {"prompts": baselines.prompts_for(probe, ids, 516), "eager": on_cpu}
    task |= {"block_size": 32 if on_cpu else 16}  # the least that it takes
    with tempfile.NamedTemporaryFile() as rates:
        command = [python, Path(__file__).with_name("vllm_rate.py"), rates.name]
        subprocess.run(command, input=json.dumps(task).encode(), stdout=sys.stderr, check=True)
        return dict(zip(("vLLM", "vLLM, one token"), json.load(rates), strict=True))


def llama_cpp_rates(manifest, ids, slot_counts):
    """Its server, with the prompt cached in each slot, asked for one token only."""
    rates, probe = {}, manifest.probe.model_dump()
    with tempfile.TemporaryDirectory() as folder:
        for kind in ("F32", "F16", "Q8_0"):
            path = convert(manifest.model, Path(folder, f"{kind}.gguf"), kind)
            for slots in slot_counts:
                options = "--parallel", slots, "--ctx-size", 256 * slots, "--cache-ram", 0
                sample = random.Random(0).sample(ids, 4 * slots)
                with LlamaServer(path, *options) as server:
                    _, rate = bare_client(server, probe, sample, 1, slots)
                rates[f"llama.cpp, {kind}, {slots} slots, one token"] = rate
    return rates


def peer_rates(manifest, ids, arguments):
    module, probe = Reference(manifest.model, attention=None).model, manifest.probe
    module.to(arguments.device, getattr(torch, manifest.dtype))
    baselines.generate_rate(module, probe, ids, 2)  # warm-up
    rates = {
        f"generate, batch {size}": baselines.generate_rate(module, probe, ids, size)
        for size in arguments.batch_sizes
    }
    if arguments.llama_cpp:
        rates |= llama_cpp_rates(manifest, ids, arguments.llama_cpp)
    # generate_batch does not take every architecture.
    if module.config.model_type == "llama" and probe.name == "echo":
        for size in (64, 256):
            rate = baselines.generate_batch_rate(module, probe, ids, 256, size)
            rates[f"generate_batch, one token, {size} positions a pass"] = rate
    return rates | (vllm_rates(arguments.vllm, manifest, ids) if arguments.vllm else {})


def report_first_pass(results, ids, device):
    """Returns the size of the weights."""
    model, sample = load(results.manifest.model, device=device), ids[:2048]
    seconds = baselines.first_pass_seconds(model, results.run, sample)
    rate = baselines.matmul_rate(model.device, model.module.dtype)
    floor = len(sample) * baselines.first_pass_flops(model, results.manifest.probe) / rate
    print(f"  first pass: {floor / seconds:.0%} of the floor at {rate / 1e9:,.0f} GFLOP/s")
    return model.module.get_memory_footprint()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="*", default=["HuggingFaceTB/SmolLM2-135M-Instruct"])
    parser.add_argument("--probes", nargs="+", default=["echo", "paper", "authors"])
    parser.add_argument("--batch-sizes", nargs="+", type=int, default=[1, 32, 64, 128])
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--tokens", type=int, help="scan a random sample; default: all tokens")
    parser.add_argument("--llama-cpp", nargs="+", type=int, metavar="SLOTS", help="to try it with")
    parser.add_argument("--vllm", metavar="PYTHON", help="of an environment that has vLLM")
    arguments = parser.parse_args()
    home = tempfile.TemporaryDirectory()
    os.environ.setdefault("GLITCHPROBER_HOME", home.name)

    print(f"{arguments.device}, {torch.get_num_threads()} threads, torch {torch.__version__}\n")
    for model in arguments.models:
        options = ["--device", arguments.device]
        if arguments.tokens:
            rows = AutoConfig.from_pretrained(model).get_text_config().vocab_size
            ids = random.Random(0).sample(range(rows), arguments.tokens)
            options += ["--ids", ",".join(map(str, ids))]
        for probe in arguments.probes:
            summary, results, peak = run_scan(model, probe, options)
            ids, seconds = results.tested.nonzero()[0].tolist(), summary["seconds"]["scan"]
            rate = len(ids) / seconds
            print(f"{model}, {probe}: {len(ids):,} tokens in {seconds:.0f} s, {rate:.0f} a second")
            weights = report_first_pass(results, ids, arguments.device) * (
                arguments.device == "cpu"
            )
            print(f"  RAM above the weights: {(peak - weights) / MIB:,.0f} MiB")
            for name, other in peer_rates(results.manifest, ids, arguments).items():
                print(f"  {name}: {other:.1f} a second, {rate / other:.1f}×", flush=True)


if __name__ == "__main__":
    main()

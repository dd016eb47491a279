"""Times scans and a repair on the shapes of large models. It downloads nothing.

    .venv/bin/python -m benchmarks.large_models [CASE...]

Each case runs in a process of its own. The first finds Triton's cache empty.
"""

import argparse
import multiprocessing
import os
import tempfile
import time
from functools import partial

import torch

from benchmarks import baselines, stand_in
from glitchprober.engine.detect import launch
from glitchprober.engine.detect.scan import Workers
from glitchprober.engine.jobs.model_cache import CachedModel
from glitchprober.engine.jobs.scheduler import Scheduler
from glitchprober.engine.model import hardware
from glitchprober.engine.model.source import Source
from glitchprober.engine.records.diagnosis import Diagnosis
from glitchprober.engine.repair import fixing
from glitchprober.engine.runs import catalog
from glitchprober.engine.runs.fixes import FixPlan
from glitchprober.engine.runs.results import Results
from glitchprober.engine.settings import FixSettings, Settings, parse_size
from glitchprober.profiles.probe import load_probe

CASES = {  # shape, and what to do besides the scan
    "cold": ("llama-7b", {}),
    "llama-7b": ("llama-7b", {"peers": True}),
    "24GB": ("llama-7b", {"max_memory": "24GB"}),
    "gemma-2b-25k": ("gemma-2b-25k", {}),
    "gemma-2b": ("gemma-2b", {}),
    "qwen-7b": ("qwen-7b", {}),
    "repair": ("llama-7b", {"repair": 1000}),
}


def run_job(scheduler, steps):
    """Seconds in all, and in each stage."""
    job, stages, started = scheduler.submit(steps), {}, time.perf_counter()
    while not job.wait(0.02):
        stages[job.snapshot.stage] = time.perf_counter() - started
    assert job.snapshot.state == "finished", job.snapshot.error
    starts = [0, *(ends := sorted(stages.values()))]
    names = sorted(stages, key=stages.get)
    parts = (
        f"{name} {end - start:.2f}" for name, start, end in zip(names, starts, ends, strict=False)
    )
    return time.perf_counter() - started, ", ".join([*parts, *job.snapshot.notes])


def measure(name, shape, peers=False, max_memory=None, repair=0):
    device = hardware.choose_devices("auto")[0]
    hardware.set_limits([device], max_memory and parse_size(max_memory))
    model, scheduler = stand_in.make_model(shape, device), Scheduler()
    source, settings, spec = Source(shape, "random"), Settings(), load_probe("echo")
    scheduler.models.cached = CachedModel(source, model, settings)
    run = catalog.run_for(shape, "random", settings, spec, fresh=True)

    def scan(job):
        job.own(run)
        yield from launch.begin_scan(run, source, settings, spec, None, Workers(), job, fresh=True)

    seconds, stages = run_job(scheduler, scan)
    peak = torch.cuda.max_memory_allocated() if device.type == "cuda" else 0
    results, probe = Results(run), run.manifest.probe
    ids = results.tested.nonzero()[0].tolist()
    print(f"\n{name} on {hardware.describe_device(device)}, {model.dtype}, {model.forward.path}")
    print(f"  head {len(probe.head_ids)}, tail {len(probe.tail_ids)}, {results.counts}")
    print(f"  scan of {len(ids):,} tokens: {seconds:.2f} s ({stages}); peak {peak / 1e9:.1f} GB")
    if repair:
        tokens = ids[-repair:]
        # So both rows of each are learned, from its spelling.
        results.diagnoses = {token: Diagnosis(cause="untrained") for token in tokens}
        plan = FixPlan(settings=FixSettings(), tokens=tokens, keep=[])
        seconds, stages = run_job(scheduler, partial(fixing.run_fix, results, plan, None, settings))
        print(f"  fix of {len(tokens):,} tokens: {seconds:.1f} s ({stages})")
        return
    sample = ids[:32_768]
    first_pass = baselines.first_pass_seconds(model, run, sample)
    rate = baselines.matmul_rate(device, model.module.dtype)
    floor = len(sample) * baselines.first_pass_flops(model, probe) / rate
    print(f"  first pass of {len(sample):,}: {first_pass:.2f} s, {floor / first_pass:.0%} of the "
          f"floor at {rate / 1e12:.0f} TFLOP/s")  # fmt: skip
    if peers:
        scheduler.models.cached = model = None
        compare(stand_in.make_module(shape, device, "sdpa"), probe, ids, seconds)


def compare(module, probe, ids, scan_seconds):
    def report(name, rate):
        seconds = len(ids) / rate
        print(f"  {name}: {seconds:,.1f} s, {seconds / scan_seconds:,.1f}× the scan", flush=True)

    baselines.generate_rate(module, probe, ids, 2)
    for size in (1, 128, 512):
        report(f"generate, batch {size}", baselines.generate_rate(module, probe, ids, size))
    for size in (256, 1024):
        rate = baselines.generate_batch_rate(module, probe, ids, 1024, size)
        report(f"generate_batch, one token, {size} positions a pass", rate)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="*", default=list(CASES), help=", ".join(CASES))
    parser.add_argument("--shape", choices=stand_in.SHAPES, help="in place of each case's own")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as home:
        os.environ.update(GLITCHPROBER_HOME=home, TRITON_CACHE_DIR=f"{home}/triton")
        for name in arguments.cases:
            shape, options = CASES[name]
            process = multiprocessing.get_context("fork").Process(
                target=measure, args=(name, arguments.shape or shape), kwargs=options
            )
            process.start()
            process.join()


if __name__ == "__main__":
    main()

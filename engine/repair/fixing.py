"""A fix: repair block by block, score the whole, and save it if asked."""

import time
from pathlib import Path

from glitchprober.engine.errors import NothingToSave
from glitchprober.engine.jobs.job import Job
from glitchprober.engine.jobs.model_cache import require_unchanged
from glitchprober.engine.model.hardware import block_flops, used_memory
from glitchprober.engine.probes.batching import retry_with_less
from glitchprober.engine.repair import saving
from glitchprober.engine.repair.embedding.method import EmbeddingMethod
from glitchprober.engine.repair.method import Method
from glitchprober.engine.repair.paper.activation import ActivationMethod, RuleMethod
from glitchprober.engine.repair.paper.finetune import FinetuneMethod
from glitchprober.engine.repair.scorecard import score
from glitchprober.engine.repair.setup import RepairSetup
from glitchprober.engine.repair.split.method import SplitMethod
from glitchprober.engine.runs.fixes import Fix, FixPlan, Repair
from glitchprober.engine.runs.results import Results
from glitchprober.engine.settings import MethodName, Settings
from glitchprober.engine.steps import Steps

METHODS: dict[MethodName, type[Method]] = {
    "embedding": EmbeddingMethod,
    "activation": ActivationMethod,
    "rule": RuleMethod,
    "split": SplitMethod,
    "finetune": FinetuneMethod,
}
MAX_BLOCK = 256
CACHED_PER_TOKEN = 900  # its contexts and gradients take as much memory as so many positions
POSITIONS_PER_TOKEN = 2200  # about what one repair costs


def run_fix(
    results: Results, plan: FixPlan, folder: Path | None, execution: Settings, job: Job
) -> Steps[None]:
    model = yield from job.models.load_for_run(results.run, execution, job)
    if folder and plan.settings.method == "embedding" and not model.gguf:
        saving.open_checkpoint(model)  # so that it is refused before any work
    fix = Fix(results.run, plan.name)
    method = METHODS[plan.settings.method](RepairSetup(model, results, plan.keep, job), fix, plan)
    job.update(forward=model.forward.path)

    scorecard, repairs = fix.read_scorecard(), fix.read_repairs("settled")
    if scorecard is None or repairs is None:
        yield from method.prepare(plan.tokens)
        fix.write_plan(plan)
        tokens = [token for token in plan.tokens if token not in method.obstacles]
        repairs = yield from method.settle((yield from _repair_all(method, tokens, job)))
        fix.write_repairs("settled", repairs)
    patch = method.patch([repair for repair in repairs if not repair.reason])
    if scorecard is None:
        scorecard = yield from score(method, repairs, patch)
        fix.write_scorecard(scorecard)
    if folder and not patch.ids:
        raise NothingToSave(
            f"None of the {len(repairs):,} tokens could be patched, so {folder} was not written. "
            "The same command without --save says why."
        )
    if folder:
        job.stage("save")
        yield
        yield from require_unchanged(results.run)
        yield from saving.save(patch, fix, scorecard, folder, execution.trust_remote_code, job)
        job.stage("save", 1, 1)
        job.update(saved=str(folder))


def _block_size(method: Method) -> int:
    """Tokens that are repaired together."""
    model = method.model
    flops = 2 * model.module.num_parameters() * POSITIONS_PER_TOKEN
    by_time = block_flops(model.device, model.module.dtype) // flops
    by_memory = model.free_memory() // method.setup.text_head.cache_bytes(CACHED_PER_TOKEN)
    return int(max(min(by_time, by_memory // 8 * 8 or by_memory, MAX_BLOCK), 1))


def _repair_all(method: Method, tokens: list[int], job: Job) -> Steps[list[Repair]]:
    model, fix = method.model, method.fix
    repairs: list[Repair] = []
    size = _block_size(method)
    began, computed = time.monotonic(), 0

    def repair_next_block() -> Steps[list[Repair]]:
        return method.repair(tokens[len(repairs) : len(repairs) + size])

    def halve() -> bool:
        nonlocal size
        size //= 2
        if size:
            job.note(f"Out of memory: going on with {size} tokens at a time.")
        return size > 0

    while len(repairs) < len(tokens):
        job.stage("repair", len(repairs), len(tokens))
        if stored := fix.read_repairs(f"block-{len(repairs):06d}"):
            repairs += stored
            continue
        repaired = yield from retry_with_less(repair_next_block, halve)
        fix.write_repairs(f"block-{len(repairs):06d}", repaired)
        repairs += repaired
        computed += len(repaired)
        rate = computed / max(time.monotonic() - began, 1e-6)
        job.update(
            rate=rate,
            seconds_left=(len(tokens) - len(repairs)) / rate,
            checkpoint_time=time.time(),
            memory=used_memory(model.device),
        )
    job.stage("repair", len(tokens), len(tokens))
    job.update(rate=None, seconds_left=None)
    return repairs

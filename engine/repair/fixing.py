"""A fix: repair block by block, score the whole, and save it if asked."""

import time
from pathlib import Path

from engine.errors import JobError, NothingToSave
from engine.model.hardware import block_flops, is_out_of_memory, used_memory
from engine.repair import saving
from engine.repair.activation import ActivationMethod, RuleMethod
from engine.repair.embedding.method import EmbeddingMethod
from engine.repair.finetune import FinetuneMethod
from engine.repair.method import Method
from engine.repair.scorecard import score
from engine.repair.split import SplitMethod
from engine.repair.workshop import Workshop
from engine.residence import model_of, require_unchanged
from engine.runs.fixes import Fix, FixPlan, Repair
from engine.runs.results import Results
from engine.settings import MethodName, Settings
from engine.steps import Steps
from engine.worker import Job

METHODS: dict[MethodName, type[Method]] = {
    "embedding": EmbeddingMethod,
    "activation": ActivationMethod,
    "rule": RuleMethod,
    "split": SplitMethod,
    "finetune": FinetuneMethod,
}
MAX_BLOCK = 256
CACHED_PER_TOKEN = 900  # its contexts and gradients take as much memory as so many positions
POSITIONS_PER_TOKEN = 1000  # half of what one repair costs, since a block may last two of a scan's


def run_fix(
    results: Results, plan: FixPlan, folder: Path | None, execution: Settings, job: Job
) -> Steps[None]:
    model = yield from model_of(results.run, execution, job)
    if folder and plan.settings.method == "embedding":
        saving.open_checkpoint(model)  # so that it is refused before any work
    fix = Fix(results.run, plan.name)
    method = METHODS[plan.settings.method](Workshop(model, results, plan.keep, job), fix, plan)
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


def _block_size(method: Method) -> int:
    """Tokens that are repaired together."""
    model = method.model
    flops = 2 * model.module.num_parameters() * POSITIONS_PER_TOKEN
    by_time = block_flops(model.device, model.module.dtype) // flops
    by_memory = model.free_memory() // method.workshop.text_head.cache_bytes(CACHED_PER_TOKEN)
    return int(max(min(by_time, by_memory // 8 * 8 or by_memory, MAX_BLOCK), 1))


def _repair_all(method: Method, tokens: list[int], job: Job) -> Steps[list[Repair]]:
    model, fix = method.model, method.fix
    repairs: list[Repair] = []
    size = _block_size(method)
    began, computed = time.monotonic(), 0
    while block := tokens[len(repairs) : len(repairs) + size]:
        job.stage("repair", len(repairs), len(tokens))
        if stored := fix.read_repairs(f"block-{len(repairs):06d}"):
            repairs += stored
            continue
        try:
            repaired = yield from method.repair(block)
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            if not (size := size // 2):
                raise JobError("Out of memory even for one token. Free some and resume.") from error
            job.note(f"Out of memory: going on with {size} tokens at a time.")
            continue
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

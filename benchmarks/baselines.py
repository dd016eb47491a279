"""What the scan is measured against: its peers, and the hardware's limit."""

import dataclasses
import logging
import random
import time

import torch
from transformers import ContinuousBatchingConfig, GenerationConfig

from glitchprober.engine.detect.features import FeatureReader
from glitchprober.engine.detect.screening import Screening
from glitchprober.engine.model.hook_points import HookPoints
from glitchprober.engine.probes.batching import choose_batching
from glitchprober.engine.probes.decoding import FirstStep
from glitchprober.engine.probes.passes import logprobs_of

logging.getLogger("ContinuousBatchingLogger").disabled = True


def timed(work):
    """Seconds, with the device's queue drained on both sides."""
    wait = torch.cuda.synchronize if torch.cuda.is_available() else lambda: None
    wait()
    started = time.perf_counter()
    work()
    wait()
    return time.perf_counter() - started


def prompts_for(probe, ids, count):
    sample = random.Random(count).sample(ids, min(count, len(ids)))
    return [[*probe.head_ids, token, *probe.tail_ids] for token in sample]


def generate_rate(module, probe, ids, batch_size):
    """Tokens a second through `generate`, scaled from one batch."""
    prompts = torch.tensor(prompts_for(probe, ids, batch_size), device=module.device)
    config = GenerationConfig(
        max_new_tokens=probe.max_new_tokens,
        eos_token_id=probe.eos_ids,
        pad_token_id=probe.eos_ids[0],
    )
    mask = torch.ones_like(prompts)
    return len(prompts) / timed(lambda: module.generate(prompts, config, attention_mask=mask))


def generate_batch_rate(module, probe, ids, count, batch_tokens):
    """Through `generate_batch` with prefix sharing, asked for one token: too few for a verdict.
    Its start-up is not counted."""
    fields = {field.name for field in dataclasses.fields(ContinuousBatchingConfig)}
    page = {"page_size" if "page_size" in fields else "block_size": 4}  # it shares whole pages
    batching = ContinuousBatchingConfig(
        **page, max_batch_tokens=batch_tokens, num_blocks=max(8192, 8 * batch_tokens)
    )
    config = GenerationConfig(max_new_tokens=1, eos_token_id=-1, do_sample=False)

    def ask(prompts):
        outputs = module.generate_batch(prompts, config, batching, persistent_manager=True)
        assert [len(output.generated_tokens) for output in outputs.values()] == [1] * len(prompts)

    try:
        ask(prompts_for(probe, ids, 2))  # which also puts the head into its cache
        prompts = prompts_for(probe, ids, count)
        return len(prompts) / timed(lambda: ask(prompts))
    finally:
        module.destroy_cached_continuous_batching_manager()


def matmul_rate(device, dtype):
    """FLOP/s that the device sustains on a large product for two seconds, with its best kernel."""
    size = 8192 if device.type == "cuda" else 2048
    left, right = torch.randn(2, size, size, device=device, dtype=dtype)
    kernels = [lambda: left @ right.T]
    if device.type == "cpu" and torch.backends.mkldnn.is_available():
        linear = torch.ops.mkldnn._linear_pointwise
        layouts = (right, right.T, torch.ops.mkldnn._reorder_linear_weight(right, size))
        kernels += [lambda w=w: linear(left, w, None, "none", [], "") for w in layouts]

    def sustained(kernel):
        kernel()
        repeats = max(1, round(2 / timed(kernel)))
        return repeats * 2 * size**3 / timed(lambda: [kernel() is None for _ in range(repeats)])

    return max(map(sustained, kernels))


def first_pass_flops(model, probe):
    """For one token: every layer's matrices at each position, and the output layer once."""
    output = model.module.get_output_embeddings().weight
    lookups = [m.weight for m in model.module.modules() if isinstance(m, torch.nn.Embedding)]
    inner = (p for p in model.module.parameters() if not any(p is w for w in (output, *lookups)))
    return 2 * (probe.positions * sum(p.numel() for p in inner if p.ndim > 1) + output.numel())


def first_pass_seconds(model, run, ids):
    """The scan's first pass over `ids`, with its features and choice of the next token."""
    manifest, probe = run.manifest, run.manifest.probe
    points = HookPoints(model.module, manifest.key_layers)
    reader = FeatureReader(points, manifest.hook_points, ["last", "token"], probe)
    model.forward.check(probe.head_ids, probe.longest)
    screening, head = Screening(run, reader, model.device), model.forward.head(probe.head_ids)
    size = choose_batching(model, probe, head, None).first_pass

    def first_pass(batch):
        prompts = torch.tensor([[token, *probe.tail_ids] for token in batch], device=model.device)
        logits = head.start(len(batch)).advance(prompts)
        logits.max(-1).indices.tolist()
        return FirstStep(logits, logprobs_of(logits, prompts[:, 0]))

    def all_batches(ids):
        for batch in (ids[start : start + size] for start in range(0, len(ids), size)):
            screening.take(batch, lambda batch=batch: first_pass(batch))

    all_batches(ids[:size])  # warm-up
    return timed(lambda: all_batches(ids))

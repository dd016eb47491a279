"""The paper's fine-tuning baseline: 3,000 repetition pairs. LoRA through peft is our choice."""

import copy
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from glitchprober.engine.model.language_model import LanguageModel
from glitchprober.engine.probes.prompts import compile_probe, encode_tail
from glitchprober.engine.records.vocabulary import Verdict
from glitchprober.engine.repair.method import Method
from glitchprober.engine.repair.patch import Patch
from glitchprober.engine.runs.fixes import Repair
from glitchprober.engine.runs.folder import Arrays
from glitchprober.engine.steps import Steps
from glitchprober.profiles.repair_prompts import load_repair_prompts

PAIRS, BATCH = 3000, 12
RANK, RATE = 8, 2e-4
CHECKPOINT_STEPS = 10
MOMENTS = ("exp_avg", "exp_avg_sq")


class LoraPatch(Patch):
    acts_on_all_text = True

    def __init__(self, model: LanguageModel, ids: list[int], weights: Arrays) -> None:
        super().__init__(model, ids)
        self._factors = {}
        for name in [key.partition(".lora_A")[0] for key in weights if ".lora_A" in key]:
            layer = model.module.get_submodule(name)
            self._factors[layer] = [
                torch.tensor(weights[f"{name}.lora_{side}.default.weight"]).T.to(model.device)
                for side in "AB"
            ]

    @contextmanager
    def applied(self, onward: Tensor, last: int) -> Iterator[None]:
        def add(down: Tensor, up: Tensor, _: nn.Module, inputs: Any, output: Tensor) -> Tensor:
            change: Tensor = inputs[0].to(down) @ down @ up
            return output + change.to(output)

        with ExitStack() as hooks:
            for layer, (down, up) in self._factors.items():
                hooks.enter_context(layer.register_forward_hook(partial(add, down, up)))
            yield


class FinetuneMethod(Method):
    def prepare(self, tokens: list[int]) -> Steps[None]:
        if self.fix.run.read(self.fix.file("lora")) is None:
            yield from self._train(tokens)

    def repair(self, block: list[int]) -> Steps[list[Repair]]:
        yield
        return [Repair(token) for token in block]  # the same weights serve every token

    def patch(self, repairs: list[Repair]) -> Patch:
        weights = self.fix.run.require(self.fix.file("lora"))
        return LoraPatch(self.model, [repair.id for repair in repairs], weights)

    def _train(self, tokens: list[int]) -> Steps[None]:
        run, module = self.fix.run, self._trainable_twin()
        weights = {name: p for name, p in module.named_parameters() if p.requires_grad}
        optimizer, first = torch.optim.AdamW(weights.values(), RATE), 0
        if stored := run.read(self.fix.file("training")):
            first = int(stored["step"])
            for name, weight in weights.items():
                weight.data.copy_(torch.from_numpy(stored[name]))
                moments = {m: weight.new_tensor(stored[f"{m}/{name}"]) for m in MOMENTS}
                optimizer.state[weight] = moments | {"step": torch.tensor(float(first))}
        for step, (ids, length) in enumerate(self._batches(tokens)):
            if step < first:
                continue
            self.setup.job.stage("train", step * BATCH, PAIRS)
            with torch.enable_grad():
                logits = module(ids[:, :-1], use_cache=False, logits_to_keep=length).logits
                targets = ids[:, -length:].flatten()
                loss = nn.functional.cross_entropy(
                    logits[:, -length:].flatten(0, 1).float(), targets
                )
                # A weight that this batch did not reach still gets a step, and so has a state.
                slopes = torch.autograd.grad(loss, list(weights.values()), materialize_grads=True)
            for weight, slope in zip(weights.values(), slopes, strict=True):
                weight.grad = slope
            optimizer.step()
            if (step + 1) % CHECKPOINT_STEPS == 0:
                state = {
                    f"{m}/{n}": optimizer.state[w][m] for n, w in weights.items() for m in MOMENTS
                }
                run.write(self.fix.file("training"), step=step + 1, **_arrays(weights | state))
            yield
        self.setup.job.stage("train", PAIRS, PAIRS)
        run.write(self.fix.file("lora"), **_arrays(weights))
        run.remove(self.fix.file("training"))

    def _trainable_twin(self) -> nn.Module:
        """New modules around the same weights, so that the engine's model stays as it is."""
        import peft

        module = self.model.module
        shared = {id(tensor): tensor for tensor in (*module.parameters(), *module.buffers())}
        layers = [
            name
            for name, layer in module.named_modules()
            if isinstance(layer, nn.Linear | Conv1D) and layer is not module.get_output_embeddings()
        ]
        config = peft.LoraConfig(r=RANK, lora_alpha=RANK, target_modules=layers)
        config.fan_in_fan_out = isinstance(module.get_submodule(layers[0]), Conv1D)
        torch.manual_seed(self.settings.seed)
        twin = peft.inject_adapter_in_model(config, copy.deepcopy(module, shared))
        for weight in twin.parameters():
            if weight.requires_grad:
                weight.data = weight.data.float()
        return twin

    def _batches(self, tokens: list[int]) -> Iterator[tuple[Tensor, int]]:
        """Requests that are no probes with their answers, and the answers' length. Half ask for
        the tokens to repair, and half for normal ones."""
        rng = np.random.default_rng(self.settings.seed)
        normal = np.flatnonzero(self.setup.results.verdicts == Verdict.normal)
        asked = rng.choice(normal if len(normal) else tokens, PAIRS)
        asked[::2] = np.resize(rng.permutation(tokens), len(asked[::2]))
        requests = load_repair_prompts().request_prompts()
        for step, batch in enumerate(asked.reshape(-1, BATCH).tolist()):
            spec = requests[step % len(requests)]
            ending = spec.prefill[-1] + "."  # the closing quote
            probe = compile_probe(spec, self.model)
            end = [*encode_tail(self.model.tokenizer, ending), *probe.eos_ids[:1]]
            ids = [[*probe.head_ids, token, *probe.tail_ids, token, *end] for token in batch]
            yield torch.tensor(ids, device=self.model.device), 1 + len(end)


def _arrays(tensors: dict[str, Any]) -> Arrays:
    return {name: tensor.detach().cpu().numpy() for name, tensor in tensors.items()}

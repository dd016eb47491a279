"""Faster kernels for a stock model's layers. Each computes what the layer it serves computes."""

from collections.abc import Callable
from functools import partial

from torch import nn
from transformers import PreTrainedModel
from transformers.activations import NewGELUActivation

from engine.model.kernels import fused, onednn


def use_fast_kernels(model: PreTrainedModel) -> None:
    # On a slice of the positions, torch multiplies a frozen matrix row by row: 100 times slower.
    model.get_output_embeddings().register_forward_pre_hook(
        lambda _, inputs: (inputs[0].contiguous(), *inputs[1:])
    )
    embeddings = {id(m.weight) for m in model.modules() if isinstance(m, nn.Embedding)}
    for module in model.modules():
        forward: Callable[..., object] | None
        if type(module) is NewGELUActivation:  # written as eight separate operations
            forward = partial(nn.functional.gelu, approximate="tanh")
        else:
            forward = onednn.forward_for(module, embeddings) or fused.forward_for(module)
        if forward:
            # On a model that is spread over devices, accelerate has wrapped some of them.
            name = "_old_forward" if hasattr(module, "_old_forward") else "forward"
            setattr(module, name, forward)

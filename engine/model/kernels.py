"""Faster kernels for a stock model's layers. Each computes what the layer it serves computes."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.activations import NewGELUActivation
from transformers.pytorch_utils import Conv1D


def use_fast_kernels(model: nn.Module) -> None:
    embeddings = {id(m.weight) for m in model.modules() if isinstance(m, nn.Embedding)}
    for module in model.modules():
        if type(module) is NewGELUActivation:  # written as eight separate operations
            module.forward = partial(nn.functional.gelu, approximate="tanh")  # type: ignore[method-assign]
        elif type(module) in (nn.Linear, Conv1D) and _suits_onednn(module.get_parameter("weight")):
            weight = module.get_parameter("weight")
            if type(module) is nn.Linear and id(weight) not in embeddings:
                # Same values, stored input-major, which oneDNN reads without transposing.
                weight.data = weight.data.T.contiguous().T
            module.forward = partial(_onednn_linear, module)


def _suits_onednn(weight: Tensor) -> bool:
    """torch sends float32 products to MKL, which leaves half of an AMD core's vector unit idle."""
    return (
        weight.device.type == "cpu"
        and weight.dtype == torch.float32
        and torch.backends.mkldnn.is_available()
        and torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    )


def _onednn_linear(module: Any, inputs: Tensor) -> Tensor:
    if inputs.requires_grad:  # the kernel has no backward pass
        stock: Tensor = type(module).forward(module, inputs)
        return stock
    weight = module.weight.T if isinstance(module, Conv1D) else module.weight
    outputs: Tensor = torch.ops.mkldnn._linear_pointwise(
        inputs, weight, module.bias, "none", [], ""
    )
    return outputs

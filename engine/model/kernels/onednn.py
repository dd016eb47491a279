"""Linear layers on a CPU, through oneDNN."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D


def forward_for(module: nn.Module, embeddings: set[int]) -> Callable[[Tensor], Tensor] | None:
    """`embeddings` are the ids of the weights in which rows are looked up."""
    if type(module) not in (nn.Linear, Conv1D):
        return None
    weight = module.get_parameter("weight")
    if not _suits_onednn(weight):
        return None
    if type(module) is nn.Linear and id(weight) not in embeddings:
        # Same values, stored input-major, which oneDNN reads without transposing.
        weight.data = weight.data.T.contiguous().T
    return partial(_onednn_linear, module)


def _suits_onednn(weight: Tensor) -> bool:
    """torch sends float32 products to MKL, which leaves half of an AMD core's vector unit idle."""
    return (
        weight.device.type == "cpu"
        and weight.dtype == torch.float32
        and torch.backends.mkldnn.is_available()
        and torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    )


def _onednn_linear(module: Any, inputs: Tensor) -> Tensor:
    weight = module.weight.T if isinstance(module, Conv1D) else module.weight
    linear = _FrozenLinear.apply if inputs.requires_grad else _product
    outputs: Tensor = linear(inputs, weight, module.bias)
    return outputs


def _product(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    outputs: Tensor = torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")
    return outputs


class _FrozenLinear(torch.autograd.Function):
    """The kernel has no backward pass of its own. Weights are never trained here."""

    @staticmethod
    def forward(context: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        context.weight = weight
        return _product(inputs, weight, bias).detach()  # no view, so that OLMo may clip it in place

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        return _product(gradients[0], context.weight.T, None), None, None

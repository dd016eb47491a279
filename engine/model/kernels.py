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
        return _product(inputs, weight, bias)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        return _product(gradients[0], context.weight.T, None), None, None

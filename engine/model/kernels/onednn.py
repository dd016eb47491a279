"""Linear layers on a CPU, through oneDNN."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.activations import SiLUActivation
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


def gated_forward_for(mlp: Any) -> Callable[[Tensor], Tensor] | None:
    """For Llama's MLP: the activation and the product are done as each projection is stored."""
    is_silu = type(mlp.act_fn) in (SiLUActivation, nn.SiLU)
    return (
        partial(_gated, mlp)
        if is_silu and type(mlp.up_proj) is nn.Linear and _suits_onednn(mlp.up_proj.weight)
        else None
    )


def _gated(mlp: Any, inputs: Tensor) -> Any:
    gate, up = mlp.gate_proj, mlp.up_proj
    is_plain = type(gate) is type(up) is nn.Linear and not (
        gate._forward_hooks or up._forward_hooks
    )
    if inputs.requires_grad or not is_plain:
        return type(mlp).forward(mlp, inputs)
    linear = torch.ops.mkldnn._linear_pointwise
    opening = linear(inputs, gate.weight, gate.bias, "swish", [], "")
    return mlp.down_proj(linear.binary(inputs, opening, up.weight, up.bias, "mul"))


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

"""Matrix products on a CPU, through oneDNN."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.backends.cpu import get_cpu_capability
from transformers.activations import SiLUActivation
from transformers.pytorch_utils import Conv1D

IS_USABLE = torch.backends.mkldnn.is_available() and "AVX" in get_cpu_capability()
HAS_AVX512 = get_cpu_capability() == "AVX512"
# Without it, torch's own product is faster from so many positions on, and up to so many outputs.
LEAST_FOR_MKL, WIDEST_FOR_MKL = 256, 16384
# Under these, a call costs more than it saves: a matrix's values, and a convolution's positions.
LEAST_WEIGHTS, LEAST_CONVOLVED = 1 << 16, 64
PACKED_FOR = 128  # positions; a hint, and any number works

_is_rounding = ContextVar("is_rounding", default=False)
# Not on the layers, since a packed tensor would stop a model from being copied.
_rounded: WeakKeyDictionary[nn.Module, tuple[Tensor, Tensor]] = WeakKeyDictionary()
_mean_rows: WeakKeyDictionary[nn.Module, Tensor] = WeakKeyDictionary()  # left out of the rounding


def forward_for(module: nn.Module) -> Callable[[Tensor], Tensor] | None:
    if type(module) in (nn.Linear, Conv1D) and _suits_onednn(module.get_parameter("weight")):
        return partial(_onednn_linear, module)
    return None


def lay_out_weights(model: nn.Module) -> None:
    """The same values, in the order in which this processor's kernels read them fastest."""
    looked_up = {id(layer.weight) for layer in model.modules() if isinstance(layer, nn.Embedding)}
    for layer in model.modules():
        if type(layer) not in (nn.Linear, Conv1D) or id(layer.weight) in looked_up:
            continue
        weight = layer.get_parameter("weight")
        is_input_major = isinstance(layer, Conv1D)
        if _suits_onednn(weight) and is_input_major != HAS_AVX512:
            weight.data = weight.data.T.contiguous().T


def forget_rounded_copies(model: nn.Module) -> None:
    for layer in model.modules():
        _rounded.pop(layer, None)
        _mean_rows.pop(layer, None)


def keep_rounded_copies(model: Any, room: int) -> None:
    """For `rounding`: each matrix in bfloat16, packed once for each direction. Only where the CPU
    multiplies that itself, and the copies, as large as the weights, take at most `room` bytes."""
    layers = [
        layer
        for layer in model.modules()
        if type(layer) in (nn.Linear, Conv1D)
        and _suits_onednn(layer.weight)
        and layer not in _rounded
    ]
    if torch.cpu._is_avx512_bf16_supported() and sum(m.weight.nbytes for m in layers) <= room:
        pack = torch.ops.mkldnn._reorder_linear_weight
        for layer in layers:
            weight = _matrix(layer).detach()
            # Logits may all be near -100, where bfloat16 has steps of half a nat.
            if layer is model.get_output_embeddings():
                _mean_rows[layer] = weight.mean(0)
                weight = weight - _mean_rows[layer]
            forward, backward = (m.bfloat16().contiguous() for m in (weight, weight.T))
            _rounded[layer] = pack(forward, PACKED_FOR), pack(backward, PACKED_FOR)


@contextmanager
def rounding() -> Iterator[None]:
    """For passes that need not be exact: their products use any rounded copies."""
    token = _is_rounding.set(True)
    try:
        yield
    finally:
        _is_rounding.reset(token)


def gated(mlp: Any, inputs: Tensor) -> Tensor | None:
    """Llama's hidden values, with the activation and the product done as each projection is
    stored. None where the kernel does not suit, or where a hook or a gradient needs the parts."""
    gate, up = mlp.gate_proj, mlp.up_proj
    if (
        inputs.requires_grad
        or _is_rounding.get()
        or type(mlp.act_fn) not in (SiLUActivation, nn.SiLU)
        or any(type(part) is not nn.Linear or part._forward_hooks for part in (gate, up))
        or not _is_worth_a_call(up.weight)
    ):
        return None
    if _suits_mkl(inputs, up.weight):
        return nn.functional.silu(gate(inputs), inplace=True).mul_(up(inputs))
    fused = torch.ops.mkldnn._linear_pointwise
    opening = fused(inputs, gate.weight, gate.bias, "swish", [], "")
    hidden: Tensor = fused.binary(inputs, opening, up.weight, up.bias, "mul")
    return hidden


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """As torch's, for a weight that is not trained."""
    if not _is_worth_a_call(weight):
        return nn.functional.linear(inputs, weight, bias)
    return _frozen_linear(inputs, (weight, weight.T), bias)


def by_head(inputs: Tensor, weights: Tensor) -> Tensor:
    """[rows, new, heads, in] by [kv heads, out, in], giving [rows, new, heads, out]."""
    (rows, new, heads, width), kv_heads = inputs.shape, len(weights)
    if rows * new < LEAST_CONVOLVED or not _suits_onednn(weights):
        grouped = inputs.reshape(rows * new, kv_heads, -1).transpose(0, 1)
        products = (grouped.reshape(kv_heads, -1, width) @ weights.mT).view(
            kv_heads, rows * new, -1
        )
        return products.transpose(0, 1).reshape(rows, new, heads, -1)
    # A grouped convolution of one pixel is the only such product that torch sends to oneDNN.
    filters = weights.repeat_interleave(heads // kv_heads, 0).reshape(-1, width, 1, 1)
    image = inputs.reshape(1, rows * new, 1, -1).permute(0, 3, 1, 2)  # channels last
    outputs = nn.functional.conv2d(image, filters, groups=heads)
    return outputs.permute(0, 2, 3, 1).reshape(rows, new, heads, -1)


def _suits_onednn(weight: Tensor) -> bool:
    """torch sends float32 products to MKL, which does not use an AMD core's AVX-512."""
    return IS_USABLE and weight.is_cpu and weight.dtype == torch.float32


def _is_worth_a_call(weight: Tensor) -> bool:
    return weight.numel() >= LEAST_WEIGHTS and _suits_onednn(weight)


def _suits_mkl(inputs: Tensor, weight: Tensor) -> bool:
    is_faster = inputs.shape[:-1].numel() >= LEAST_FOR_MKL or _is_faster_turned(inputs, weight)
    return is_faster and len(weight) <= WIDEST_FOR_MKL and not HAS_AVX512


def _is_faster_turned(inputs: Tensor, weight: Tensor) -> bool:
    """With the weight on the left, MKL is up to a third faster on whole sixteens of positions,
    until turning the result back costs more than that."""
    positions = inputs.shape[:-1].numel()
    return positions in range(32, weight.shape[1] // 3, 16) and weight.is_contiguous()


def _mkl_product(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if not _is_faster_turned(inputs, weight):
        return nn.functional.linear(inputs, weight, bias)
    turned = weight @ inputs.reshape(-1, inputs.shape[-1]).T
    outputs = turned.T.contiguous().view(*inputs.shape[:-1], -1)
    return outputs if bias is None else outputs.add_(bias)


def _matrix(module: Any) -> Tensor:
    weight: Tensor = module.weight.T if isinstance(module, Conv1D) else module.weight
    return weight


def _onednn_linear(module: Any, inputs: Tensor) -> Tensor:
    if _is_rounding.get() and module in _rounded:
        outputs = _frozen_linear(inputs, _rounded[module], module.bias)
        if module in _mean_rows:
            outputs += inputs @ _mean_rows[module][:, None]
        return outputs
    return linear(inputs, _matrix(module), module.bias)


def _frozen_linear(inputs: Tensor, weights: tuple[Tensor, Tensor], bias: Tensor | None) -> Tensor:
    """`weights` are for the forward and the backward pass."""
    if not inputs.requires_grad:
        return _product(inputs, weights[0], bias)
    outputs: Tensor = _FrozenLinear.apply(inputs, weights, bias)  # type: ignore[no-untyped-call]
    return outputs


def _product(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    kernel: Callable[..., Tensor] = torch.ops.mkldnn._linear_pointwise
    if weight.dtype != torch.bfloat16:
        if _suits_mkl(inputs, weight):
            return _mkl_product(inputs, weight, bias)
        return kernel(inputs, weight, bias, "none", [], "")
    # The bias stays exact, since it may be far larger than the product.
    outputs = kernel(inputs.bfloat16(), weight, None, "none", [], "").float()
    return outputs if bias is None else outputs.add_(bias)


class _FrozenLinear(torch.autograd.Function):
    """The kernel has no backward pass of its own. Weights are never trained here."""

    @staticmethod
    def forward(
        context: Any, inputs: Tensor, weights: tuple[Tensor, Tensor], bias: Tensor | None
    ) -> Tensor:
        weight, context.transposed = weights
        return _product(inputs, weight, bias).detach()  # no view, so that OLMo may clip it in place

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        return _product(gradients[0], context.transposed, None), None, None

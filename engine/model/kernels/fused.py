"""Fused MLP gates, norms and rotary embeddings.

transformers copies Llama's layers into most other architectures. A layer gets a fused kernel only
if its code is, instruction for instruction, the code that the kernel stands in for.
"""

import inspect
from collections.abc import Callable
from functools import cache, partial
from importlib import import_module
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import rms_norm
from transformers.activations import GELUTanh, SiLUActivation
from transformers.models.gemma.modeling_gemma import GemmaRMSNorm
from transformers.models.llama import modeling_llama as llama

from glitchprober.engine.model.kernels import onednn

ROTARY = "apply_rotary_pos_emb"


def triton_for(*tensors: Tensor) -> Any:
    """The Triton kernels, if they can take these tensors. They have no backward pass."""
    if tensors[0].is_cuda and not any(tensor.requires_grad for tensor in tensors):
        return _triton(tensors[0].device)
    return None


@cache
def _triton(device: torch.device) -> Any:
    try:
        kernels = import_module("glitchprober.engine.model.kernels.triton_kernels")
        kernels.gated(*torch.zeros(2, 16, device=device), is_gelu=False)
    except Exception:  # Triton needs Linux, a C compiler and a recent card
        return None
    return kernels


def forward_for(module: Any) -> Callable[..., Any] | None:
    kind, weight = type(module), next(module.parameters(), None)
    if weight is None:
        return None
    if _same_code(kind.forward, llama.LlamaMLP.forward):
        is_known = type(module.act_fn) in (SiLUActivation, nn.SiLU, GELUTanh)
        return partial(_mlp, module) if is_known else None
    if _same_code(kind.forward, llama.LlamaRMSNorm.forward):
        return partial(_norm, module)
    if _same_code(kind.forward, GemmaRMSNorm.forward) and _same_code(
        kind._norm, GemmaRMSNorm._norm
    ):
        return partial(_offset_norm, module)
    return _with_fused_rotary(module)


def _norm(module: Any, inputs: Tensor) -> Tensor:
    if inputs.is_cpu and inputs.dtype == torch.float32 and not inputs.requires_grad:
        # There `rms_norm` is not fused, and would store every square.
        scale = torch.linalg.vector_norm(inputs, dim=-1, keepdim=True).square_()
        scale.div_(inputs.shape[-1]).add_(module.variance_epsilon).rsqrt_()
        return torch.mul(inputs, scale).mul_(module.weight)
    return rms_norm(inputs, module.weight.shape, module.weight, module.variance_epsilon)


def _offset_norm(module: Any, inputs: Tensor) -> Tensor:
    """Its scale is 1 + weight, which half precision could not hold exactly."""
    normed = rms_norm(inputs, module.weight.shape, None, module.eps)
    return torch.addcmul(normed, normed, module.weight)


def _mlp(module: Any, inputs: Tensor) -> Any:
    if (hidden := onednn.gated(module, inputs)) is not None:
        return module.down_proj(hidden)
    gate, data = module.gate_proj(inputs), module.up_proj(inputs)
    if kernels := triton_for(gate, data):
        return module.down_proj(kernels.gated(gate, data, type(module.act_fn) is GELUTanh))
    opening = module.act_fn(gate)
    return module.down_proj(opening * data if opening.requires_grad else opening.mul_(data))


def _with_fused_rotary(module: Any) -> Callable[..., Any] | None:
    forward = type(module).forward
    if not isinstance(forward, FunctionType) or ROTARY not in forward.__code__.co_names:
        return None
    names = forward.__globals__
    if not all(_same_code(names.get(n), getattr(llama, n)) for n in (ROTARY, "rotate_half")):
        return None
    return partial(_attention, module)


def _attention(module: Any, *inputs: Any, **options: Any) -> Any:
    """The layer's own forward, which calls the rotary function by a global name."""
    names = type(module).forward.__globals__
    stock = names[ROTARY]
    names[ROTARY] = partial(_rotary, stock)
    try:
        return type(module).forward(module, *inputs, **options)
    finally:
        names[ROTARY] = stock


def _rotary(
    stock: Callable[..., Any], query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, **options: Any
) -> Any:
    is_usual = not options and cos.shape == (1, *query.shape[2:]) and cos.dtype == query.dtype
    if not is_usual:
        return stock(query, key, cos, sin, **options)
    if query.stride(3) == key.stride(3) == 1 and (kernels := triton_for(query, key)):
        return kernels.rotary(query, key, cos.contiguous(), sin.contiguous())
    half = query.shape[3] // 2
    signed = torch.cat([-sin[..., :half], sin[..., half:]], -1)
    # Turned with the heads last, as the projections lie in memory.
    turned = (
        torch.addcmul(x * cos[:, :, None], x.roll(half, -1), signed[:, :, None])
        for x in (query.transpose(1, 2), key.transpose(1, 2))
    )
    return tuple(x.transpose(1, 2) for x in turned)


def _same_code(function: Any, model: Any) -> bool:
    instructions = _instructions(function)
    return instructions is not None and instructions == _instructions(model)


@cache
def _instructions(function: Any) -> object:
    code = getattr(inspect.unwrap(function), "__code__", None)
    if code is None:
        return None
    constants = [value for value in code.co_consts if not isinstance(value, str | None)]
    return code.co_code, code.co_names, constants

"""The tuned forward path: all rows attend to one copy of the head's keys and values.

It is an attention function registered with transformers, so the model's own code does the rest.
"""

from contextlib import AbstractContextManager, nullcontext
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from transformers import AttentionInterface, PreTrainedModel

from glitchprober.engine.model.kernels.fused import triton_for
from glitchprober.engine.model.kernels.onednn import by_head

NAME = "glitchprober_shared_head"

KeysValues = dict[nn.Module, tuple[Tensor, Tensor]]  # each [rows, kv heads, positions, width]


class SharedHead:
    def __init__(self, model: PreTrainedModel, ids: list[int]) -> None:
        self.model = model
        self.last_mlp = _last_mlp(model)
        self.layers: KeysValues = {}
        self.length = 0
        first = SharedRows(self)
        first.advance(torch.tensor([ids], device=model.device))
        self.layers = {
            layer: (keys.contiguous(), values.contiguous())
            for layer, (keys, values) in first.layers.items()
        }
        self.length = len(ids)

    def start(self, count: int) -> "SharedRows":
        return SharedRows(self)

    def cache_bytes(self, positions: int) -> int:
        whole = sum(keys.nbytes + values.nbytes for keys, values in self.layers.values())
        return whole // self.length * positions


class SharedRows:
    """Holds only the positions after the head."""

    def __init__(self, head: SharedHead) -> None:
        self.head = head
        self.layers: KeysValues = {}
        self.length = 0
        self._joined = False
        self._masks: dict[tuple[int | None, torch.device], Tensor] = {}

    @torch.no_grad()
    def advance(self, ids: Tensor) -> Tensor:
        return self.run(ids, 1)[:, -1]

    def run(self, ids: Tensor, last: int) -> Tensor:
        model, start = self.head.model, self.head.length + self.length
        positions = torch.arange(start, start + ids.shape[1], device=ids.device)
        stock, model.config._attn_implementation = model.config._attn_implementation, NAME
        try:
            with _last_position_only(self.head.last_mlp if last == 1 < ids.shape[1] else None):
                logits: Tensor = model(
                    input_ids=ids,
                    position_ids=positions[None],
                    use_cache=False,
                    logits_to_keep=last,
                    shared_rows=self,
                ).logits
        finally:
            model.config._attn_implementation = stock
        self.length += ids.shape[1]
        self._masks.clear()
        return logits[:, -last:]

    def fork(self, order: list[int]) -> "SharedRows":
        rows = SharedRows(self.head)
        rows.layers, rows.length = self.layers, self.length
        rows.keep(order)
        return rows

    def keep(self, order: list[int]) -> None:
        device = self.head.model.device
        if not self._joined:  # most rows go: copy the few, and free the rest
            index = torch.tensor(order, device=device)
            self.layers = {
                layer: (_rows(keys, index), _rows(values, index))
                for layer, (keys, values) in self.layers.items()
            }
            return
        moves = [(place, row) for place, row in enumerate(order) if place != row]
        places, rows = torch.tensor(moves, dtype=torch.long, device=device).reshape(-1, 2).T
        for layer, (keys, values) in self.layers.items():
            if moves:
                for cache in (keys, values):
                    used = cache[:, :, : self.length]
                    used.index_copy_(0, places.to(cache.device), _rows(used, rows))
            self.layers[layer] = keys[: len(order)], values[: len(order)]

    @classmethod
    def join(cls, parts: list[Self], room: int) -> list[Self]:
        joined = cls(parts[0].head)
        joined.length, joined._joined = parts[0].length, True
        for layer in list(parts[0].layers):
            keys, values = zip(*(part.layers.pop(layer) for part in parts), strict=True)
            joined.layers[layer] = _stack(keys, room), _stack(values, room)
        return [joined]

    def extend(self, layer: nn.Module, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """Stores a layer's new keys and values, and returns all that the rows hold for it."""
        if not self._joined:
            if self.length:
                old_keys, old_values = self.layers[layer]
                keys, values = torch.cat([old_keys, keys], 2), torch.cat([old_values, values], 2)
            self.layers[layer] = keys, values
            return keys, values
        end = self.length + keys.shape[2]
        all_keys, all_values = (cache[:, :, :end] for cache in self.layers[layer])
        all_keys[:, :, self.length :] = keys
        all_values[:, :, self.length :] = values
        return all_keys, all_values

    def mask(self, scores: Tensor, window: int | None) -> Tensor:
        """What to add to scores [rows, new, heads, positions] to hide the future and far past."""
        if (key := (window, scores.device)) not in self._masks:
            _, new, _, total = scores.shape
            positions = torch.arange(total, device=scores.device)
            age = positions[-new:, None] - positions
            hidden = (age < 0) | (age >= (window or total))
            self._masks[key] = scores.new_zeros(new, total).masked_fill_(hidden, -torch.inf)
        return self._masks[key][:, None]


def _last_mlp(model: nn.Module) -> nn.Module | None:
    layers = getattr(model.get_decoder(), "layers", None) or getattr(model.base_model, "h", [None])  # type: ignore[operator]
    return getattr(layers[-1], "mlp", None)


def _last_position_only(mlp: nn.Module | None) -> AbstractContextManager[object]:
    """Nothing reads what the last layer's MLP makes of the other positions, unless it is hooked.
    Adding the residual spreads its one position over them."""
    if mlp is None or any(m._forward_hooks or m._forward_pre_hooks for m in mlp.modules()):
        return nullcontext()

    def cut(_: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor] | None:
        is_plain = len(inputs) == 1 and inputs[0].ndim == 3
        return (inputs[0][:, -1:].contiguous(),) if is_plain else None

    return mlp.register_forward_pre_hook(cut)


def _rows(cache: Tensor, index: Tensor) -> Tensor:
    return cache.index_select(0, index.to(cache.device))


def _stack(parts: tuple[Tensor, ...], room: int) -> Tensor:
    _, heads, length, width = parts[0].shape
    sizes = [len(part) for part in parts]
    cache = parts[0].new_empty(sum(sizes), heads, length + room, width)
    for place, part in zip(cache.split(sizes), parts, strict=True):
        place[:, :, :length] = part
    return cache


def shared_head_attention(
    module: nn.Module,
    query: Tensor,  # [rows, heads, new, width]
    key: Tensor,  # [rows, kv heads, new, width]
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    shared_rows: SharedRows,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **_: Any,
) -> tuple[Tensor, Tensor | None]:
    """Returns the output [rows, new, heads, width] and pattern [rows, heads, new, positions]."""
    rows, heads, new, width = query.shape
    kv_heads, shared = key.shape[1], shared_rows.head.length
    keys, values = shared_rows.extend(module, key, value)
    head_keys, head_values = shared_rows.head.layers.get(module) or (key[:, :, :0], value[:, :, :0])
    scaling = width**-0.5 if scaling is None else scaling
    is_plain = (
        softcap is None
        and s_aux is None
        and shared + keys.shape[2] <= (sliding_window or torch.inf)
        and values.shape[3] == width
        and query.stride(3) == keys.stride(3) == values.stride(3) == 1
    )
    if is_plain and (kernels := triton_for(query, keys, values)):
        is_read = bool(module._forward_hooks)  # only a hook looks at the pattern
        fused: tuple[Tensor, Tensor | None] = kernels.attention(
            query, (keys, values), (head_keys, head_values), scaling, is_read
        )
        return fused

    # Against the head, all rows go through one product. It leaves room for the other columns.
    positions, sinks = shared + keys.shape[2], int(s_aux is not None)
    room = (0, 0, 0, keys.shape[2] + sinks)
    scores = by_head(query.transpose(1, 2), pad(head_keys[0] * scaling, room))
    on_own = query.reshape(rows, kv_heads, -1, width) @ keys.mT * scaling
    scores[..., shared:positions] = on_own.view(rows, heads, new, -1).transpose(1, 2)
    if softcap is not None:
        scores = torch.tanh(scores / softcap) * softcap
    if s_aux is not None:  # an attention sink takes its share and contributes nothing
        scores[..., -1] = s_aux
    if new > 1 or sliding_window:
        maskable = scores[..., 0 if sliding_window else shared : positions]
        maskable += shared_rows.mask(maskable, sliding_window)
    pattern = scores.softmax(-1)  # [rows, new, heads, positions]

    own_pattern = pattern[..., shared:positions].transpose(1, 2)
    from_own = own_pattern.reshape(rows, kv_heads, -1, keys.shape[2]) @ values
    output = by_head(pattern, pad(head_values[0], room).mT)
    output += from_own.view(rows, heads, new, -1).transpose(1, 2)
    return output.contiguous(), pattern[..., :positions].transpose(1, 2)


AttentionInterface.register(NAME, shared_head_attention)

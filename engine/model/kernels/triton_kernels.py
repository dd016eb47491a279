# mypy: ignore-errors
# Triton compiles these functions from their source, in which an annotation is an instruction.
"""Triton kernels. Each reads its inputs once, where torch would pass over them several times."""

import torch
import triton
import triton.language as tl
from torch import Tensor

GATED_BLOCK = 2048
QUERY_BLOCK, KEY_BLOCK, WARPS = 16, 32, 4  # the fastest of nine on an H100


def gated(gate: Tensor, data: Tensor, is_gelu: bool) -> Tensor:
    """activation(gate) × data, with SiLU or the tanh form of GELU."""
    gate, data = gate.contiguous(), data.contiguous()
    output, count = torch.empty_like(gate), gate.numel()
    with torch.cuda.device_of(gate):
        _gated[(-(-count // GATED_BLOCK),)](gate, data, output, count, is_gelu, GATED_BLOCK)
    return output


@triton.jit
def _gated(gate, data, output, count, IS_GELU: tl.constexpr, BLOCK: tl.constexpr):
    places = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = places < count
    x = tl.load(gate + places, inside).to(tl.float32)
    # (1 + tanh(y)) / 2 is sigmoid(2y).
    opening = 1.5957691216057308 * (x + 0.044715 * x * x * x) if IS_GELU else x
    tl.store(output + places, x * tl.sigmoid(opening) * tl.load(data + places, inside), inside)


def rotary(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """`query` and `key` are [rows, heads, new, width]; `cos` and `sin` are [1, new, width]."""
    rows, heads, new, width = query.shape
    kv_heads = key.shape[1]
    turned_query = query.new_empty(rows, new, heads, width)
    turned_key = key.new_empty(rows, new, kv_heads, width)
    with torch.cuda.device_of(query):
        _rotary[(rows * new,)](
            *(query, turned_query, *query.stride()[:3]),
            *(key, turned_key, *key.stride()[:3]),
            *(cos, sin, new, heads, kv_heads, width // 2),
        )
    return turned_query.transpose(1, 2), turned_key.transpose(1, 2)


@triton.jit(do_not_specialize=["new"])
def _rotary(
    query, turned_query, query_row, query_head, query_place,
    key, turned_key, key_row, key_head, key_place,
    cos, sin, new, HEADS: tl.constexpr, KV_HEADS: tl.constexpr, HALF: tl.constexpr,
):  # fmt: skip
    position = tl.program_id(0).to(tl.int64)
    row, place = position // new, position % new
    cos, sin = cos + place * 2 * HALF, sin + place * 2 * HALF
    query += row * query_row + place * query_place
    key += row * key_row + place * key_place
    _turn(query, query_head, turned_query + position * HEADS * 2 * HALF, cos, sin, HEADS, HALF)
    _turn(key, key_head, turned_key + position * KV_HEADS * 2 * HALF, cos, sin, KV_HEADS, HALF)


@triton.jit
def _turn(source, stride, target, cos, sin, HEADS: tl.constexpr, HALF: tl.constexpr):
    heads = tl.arange(0, triton.next_power_of_2(HEADS))[:, None]
    dims = tl.arange(0, triton.next_power_of_2(HALF))[None, :]
    used = dims < HALF
    inside = (heads < HEADS) & used
    source, target = source + heads * stride + dims, target + heads * 2 * HALF + dims
    low = tl.load(source, inside).to(tl.float32)
    high = tl.load(source + HALF, inside).to(tl.float32)
    tl.store(target, low * tl.load(cos + dims, used) - high * tl.load(sin + dims, used), inside)
    dims += HALF
    turned = high * tl.load(cos + dims, used) + low * tl.load(sin + dims, used)
    tl.store(target + HALF, turned, inside)


def attention(
    query: Tensor,  # [rows, heads, new, width]
    own: tuple[
        Tensor, Tensor
    ],  # keys and values [rows, kv heads, length, width], the new ones last
    head: tuple[Tensor, Tensor],  # keys and values [1, kv heads, shared, width], contiguous
    scaling: float,
    with_pattern: bool,
) -> tuple[Tensor, Tensor | None]:
    """Causal attention over the head and then each row's own positions."""
    rows, heads, new, width = query.shape
    (keys, values), shared = own, head[0].shape[2]
    _, kv_heads, length, _ = keys.shape
    output = query.new_empty(rows, new, heads, width)
    shape = (rows, new, heads, shared + length) if with_pattern else (1,)
    scores = query.new_empty(shape, dtype=torch.float32)
    with torch.cuda.device_of(query):
        _attention[(-(-rows * new // QUERY_BLOCK), heads)](
            *(query, *query.stride()[:3], keys, *keys.stride()[:3], values, *values.stride()[:3]),
            *(head if shared else own),  # an empty tensor has no address
            *(output, scores, scaling, rows * new, new, length, shared, int(with_pattern)),
            *(heads, heads // kv_heads, width, QUERY_BLOCK, KEY_BLOCK),
            num_warps=WARPS,
            num_stages=2,
        )
    return output, scores.softmax(-1).to(query.dtype).transpose(1, 2) if with_pattern else None


@triton.jit(do_not_specialize=["count", "new", "length", "shared", "with_scores"])
def _attention(
    query, query_row, query_head, query_place,
    keys, key_row, key_head, key_place,
    values, value_row, value_head, value_place,
    head_keys, head_values, output, scores, scaling, count, new, length, shared, with_scores,
    HEADS: tl.constexpr, GROUP: tl.constexpr, WIDTH: tl.constexpr,
    QUERIES: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    """One head of a few queries. The softmax is a running one: `top` is the highest score so far,
    and `total` and `mixed` are sums of exp(score - top)."""
    head = tl.program_id(1)
    kv_head = head // GROUP
    positions = tl.program_id(0).to(tl.int64) * QUERIES + tl.arange(0, QUERIES)
    live, rows, places = positions < count, positions // new, positions % new
    dims = tl.arange(0, max(16, triton.next_power_of_2(WIDTH)))[None, :]
    inside = live[:, None] & (dims < WIDTH)
    query += (rows * query_row + head * query_head + places * query_place)[:, None] + dims
    asked = tl.load(query, inside, 0.0)
    scores += (positions * HEADS + head) * (shared + length)
    wanted = live & (with_scores != 0)
    top = tl.full([QUERIES], -1e30, tl.float32)
    total, mixed = tl.zeros([QUERIES], tl.float32), tl.zeros(asked.shape, tl.float32)

    for start in range(0, shared, KEYS):
        columns = start + tl.arange(0, KEYS)
        exists = columns < shared
        offsets = (kv_head * shared + columns)[:, None] * WIDTH + dims
        filled = exists[:, None] & (dims < WIDTH)
        block = tl.trans(tl.load(head_keys + offsets, filled, 0.0))
        many = tl.dot(asked, block, input_precision="ieee") * scaling
        tl.store(scores[:, None] + columns[None, :], many, wanted[:, None] & exists[None, :])
        many = tl.where(exists[None, :], many, -float("inf"))
        higher = tl.maximum(top, tl.max(many, 1))
        fade, weights = tl.exp(top - higher), tl.exp(many - higher[:, None])
        block = tl.load(head_values + offsets, filled, 0.0)
        mixed = tl.dot(
            weights.to(block.dtype), block, mixed * fade[:, None], input_precision="ieee"
        )
        top, total = higher, total * fade + tl.sum(weights, 1)

    keys += (rows * key_row + kv_head * key_head)[:, None] + dims
    values += (rows * value_row + kv_head * value_head)[:, None] + dims
    for place in range(length):
        is_past = place <= places + (length - new)
        seen = inside & is_past[:, None]
        key = tl.load(keys + place * key_place, seen, 0.0).to(tl.float32)
        one = tl.where(is_past, tl.sum(asked.to(tl.float32) * key, 1) * scaling, -float("inf"))
        tl.store(scores + shared + place, one, wanted)
        higher = tl.maximum(top, one)
        fade, weight = tl.exp(top - higher), tl.exp(one - higher)
        value = tl.load(values + place * value_place, seen, 0.0).to(tl.float32)
        mixed = mixed * fade[:, None] + weight[:, None] * value
        top, total = higher, total * fade + weight

    output += (positions * HEADS + head)[:, None] * WIDTH + dims
    tl.store(output, mixed / total[:, None], inside)

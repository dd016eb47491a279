"""Reads the paper's features from the key layers during a first pass."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor
from torch.nn.functional import pad

from engine.model.hook_points import HookPoints
from engine.probe import Probe

# "MLP gate" is the gate after its activation. An MLP without a gate has only those activations.
HOOK_NAMES = {
    "attention": ("attn.hook_pattern",),
    "gate": ("mlp.hook_pre", "mlp.hook_post"),
    "data": ("mlp.hook_pre_linear",),
}
KIND_NAMES = {"attention": "attention patterns", "gate": "MLP gate", "data": "MLP data"}

# Where in the prompt features are read, as an index into the positions after the head.
VIEWS = {"last": -1, "token": 0}

Sink = Callable[[str, str, Tensor], None]  # (view, hook name, values [rows, width])


def available_features(points: HookPoints, layers: list[int], kind: str) -> list[str]:
    names = (f"blocks.{layer}.{name}" for layer in layers for name in HOOK_NAMES[kind])
    return [name for name in names if name in points]


class FeatureReader:
    def __init__(self, points: HookPoints, names: list[str], views: list[str], probe: Probe):
        self._points, self._names, self.views, self._probe = points, names, views, probe

    def read(self, first_pass: Callable[[], Tensor], sink: Sink) -> Tensor:
        """Makes the pass, hands each feature to `sink` as it appears, and returns the logits."""
        with self._points.hooks({name: partial(self._take, sink) for name in self._names}):
            return first_pass()

    def _take(self, sink: Sink, activation: Tensor, hook: Any) -> None:
        for view in self.views:
            if hook.name.endswith("hook_pattern"):  # [rows, heads, new, positions]
                values = activation[:, :, VIEWS[view]]
                # A sliding-window cache leaves out the positions that get no attention.
                if gone := len(self._probe.head_ids) + self._probe.positions - values.shape[-1]:
                    values = pad(values, (gone, 0))
                values = values.flatten(1)
            else:  # [rows, new, neurons], which some models flatten
                values = activation.reshape(-1, self._probe.positions, activation.shape[-1])
                values = values[:, VIEWS[view]]
                if hook.name.endswith("hook_pre"):
                    values = self._points.activation(values)
            sink(view, hook.name, values.float())

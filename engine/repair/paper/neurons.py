"""The hooks of the paper's Algorithm 2: promote some MLP neurons, and suppress others."""

from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from glitchprober.engine.model.hook_points import HookPoints
from glitchprober.engine.model.language_model import LanguageModel
from glitchprober.engine.repair.patch import Patch
from glitchprober.engine.settings import FixSettings


@dataclass(frozen=True)
class Adjustment:
    """For the MLP gate or the MLP data of one layer."""

    up: Tensor  # [neurons]: Neun↑
    down: Tensor  # [neurons]: Neun↓
    beta: float
    alpha: float

    def apply(self, values: Tensor, settings: FixSettings) -> Tensor:
        up, down, raised = self.up.to(values.device), self.down.to(values.device), values
        if settings.variant == "authors":
            down, raised = down & (values > settings.threshold), values.abs()
        return torch.where(up, raised + self.beta, values.where(~down, values / self.alpha))


class NeuronPatch(Patch):
    """`adjustments` is keyed by the hook point at which the scan reads each feature."""

    def __init__(
        self,
        model: LanguageModel,
        ids: list[int],
        points: HookPoints,
        adjustments: dict[str, Adjustment],
        settings: FixSettings,
    ) -> None:
        super().__init__(model, ids)
        self._points, self._adjustments, self._settings = points, adjustments, settings
        self.acts_on_all_text = settings.always_on

    def applied(self, onward: Tensor, last: int) -> AbstractContextManager[object]:
        active = onward | self._settings.always_on
        if self._settings.variant == "authors":  # only where the next token is chosen
            active[:, : active.shape[1] - last] = False
        seen: dict[str, Tensor] = {}

        def remember(values: Tensor, hook: Any) -> None:
            seen[hook.name] = values

        def replace(original: Tensor, hook: Any) -> Tensor:
            adjusted = self._neurons(hook.name, original, seen)
            where = active.view(*original.shape[:-1], 1).to(original.device)
            return torch.where(where, adjusted, original)

        outputs = {f"{name.rpartition('.')[0]}.hook_post" for name in self._adjustments}
        hooks: dict[str, Any] = dict.fromkeys(self._adjustments, remember)
        return self._points.hooks(hooks | dict.fromkeys(outputs, replace))

    def _neurons(self, name: str, original: Tensor, seen: dict[str, Tensor]) -> Tensor:
        """What goes into the MLP's output projection."""

        def adjusted(point: str, values: Tensor) -> Tensor:
            return self._adjustments[point].apply(values, self._settings)

        if name in self._adjustments:  # an MLP without a gate
            return adjusted(name, original)
        gate, data = name.replace("post", "pre"), name.replace("post", "pre_linear")
        if self._settings.variant == "authors":
            opening = self._points.activation(adjusted(gate, seen.pop(gate)))
        else:
            opening = adjusted(gate, self._points.activation(seen.pop(gate)))
        return opening * adjusted(data, seen.pop(data))

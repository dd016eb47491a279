"""Faster kernels for a stock model's layers. Each computes what the layer it serves computes."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

from torch import nn
from transformers import PreTrainedModel
from transformers.activations import NewGELUActivation

from glitchprober.engine.model.kernels import fused, onednn


class FastKernels:
    """They are put in and taken out without touching a weight."""

    def __init__(self, model: PreTrainedModel) -> None:
        self._model, self._undo = model, ExitStack()
        self.is_on = False

    def turn_on(self) -> None:
        self.is_on = True
        # On a slice of the positions, torch multiplies a frozen matrix 100 times more slowly.
        hook = self._model.get_output_embeddings().register_forward_pre_hook(
            lambda _, inputs: (inputs[0].contiguous(), *inputs[1:])
        )
        self._undo.enter_context(hook)
        for layer in self._model.modules():
            if forward := _forward_for(layer):
                self._replace_forward(layer, forward)

    def turn_off(self) -> None:
        self.is_on = False
        self._undo.close()

    @contextmanager
    def turned_off(self) -> Iterator[None]:
        was_on = self.is_on
        self.turn_off()
        try:
            yield
        finally:
            if was_on:
                self.turn_on()

    def _replace_forward(self, layer: nn.Module, forward: Callable[..., object]) -> None:
        if "_old_forward" in vars(layer):  # accelerate has wrapped it, to move data between devices
            self._undo.callback(setattr, layer, "_old_forward", layer._old_forward)
            vars(layer)["_old_forward"] = forward
        elif "forward" not in vars(layer):  # or else it is the owner's own replacement
            self._undo.callback(delattr, layer, "forward")
            vars(layer)["forward"] = forward


def _forward_for(layer: nn.Module) -> Callable[..., object] | None:
    if type(layer) is NewGELUActivation:  # written as eight separate operations
        return partial(nn.functional.gelu, approximate="tanh")
    return onednn.forward_for(layer) or fused.forward_for(layer)

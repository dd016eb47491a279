"""TransformerLens hook points on a stock model.

A TransformerBridge would rewrite the model and rule out the shared head. So only its adapter is
used, to learn which modules hold what in this architecture.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.activations import ACT2FN

# Finds an activation in a module's (inputs, output).
Pick = Callable[[Any, Any], Tensor | None]


@dataclass(frozen=True)
class _Site:
    module: nn.Module
    pick: Pick
    point: Any  # a HookPoint
    before: bool  # the activation is the module's input, and a hook may replace it


class HookPoints:
    """The points of the given layers that this architecture has, by their TransformerLens names."""

    def __init__(self, model: PreTrainedModel, layers: list[int]) -> None:
        self._sites: dict[str, _Site] = {}
        self.activation: Callable[[Tensor], Tensor] = nn.Identity()
        if not layers:
            return  # without importing TransformerLens, which takes seconds
        from transformer_lens.factories.architecture_adapter_factory import (
            ArchitectureAdapterFactory,
        )
        from transformer_lens.hook_points import HookPoint
        from transformer_lens.model_bridge.sources._bridge_builder import (
            build_bridge_config_from_hf,
        )

        try:
            config = build_bridge_config_from_hf(
                model.config, type(model).__name__, str(model.name_or_path), model.dtype
            )
            adapter = ArchitectureAdapterFactory.select_architecture_adapter(config)
            blocks = adapter.get_component_mapping()["blocks"]
        except (ValueError, KeyError, ImportError):
            return  # TransformerLens does not know this architecture, or wants torchvision for it
        self.activation = ACT2FN[adapter.cfg.act_fn]
        for layer in layers:
            for name, path, pick in _places(blocks.submodules):
                try:
                    module = model.get_submodule(f"{blocks.name}.{layer}.{path}")
                except AttributeError:
                    continue  # in a hybrid, not every layer has attention
                point = HookPoint()
                point.name = f"blocks.{layer}.{name}"
                self._sites[point.name] = _Site(module, pick, point, name == "mlp.hook_post")

    def __contains__(self, name: str) -> bool:
        return name in self._sites

    @contextmanager
    def hooks(self, hooks: dict[str, Callable[..., Tensor | None]]) -> Iterator[None]:
        """Calls each `function(activation, hook)` during forward passes inside the block."""
        with ExitStack() as attached:
            for name, function in hooks.items():
                site = self._sites[name]
                site.point.add_hook(function)
                attached.callback(site.point.remove_hooks)
                attached.enter_context(
                    site.module.register_forward_pre_hook(partial(_replace, site))
                    if site.before
                    else site.module.register_forward_hook(partial(_feed, site))
                )
            yield


def _feed(site: _Site, _: nn.Module, inputs: Any, output: Any) -> None:
    if (activation := site.pick(inputs, output)) is not None:
        site.point(activation)


def _replace(site: _Site, _: nn.Module, inputs: Any) -> tuple[Any, ...]:
    return site.point(site.pick(inputs, None)), *inputs[1:]


def _places(block: dict[str, Any]) -> Iterator[tuple[str, str, Pick]]:
    """(hook name, module path in a block, where the activation is) for one architecture."""
    from transformer_lens.model_bridge import generalized_components as components

    if "attn" in block:
        yield "attn.hook_pattern", block["attn"].name, lambda _, output: output[1]
    mlp = block.get("mlp")
    if not isinstance(mlp, components.MLPBridge):
        return  # none, or a mixture of experts
    prefix = f"{mlp.name}." if mlp.name else ""
    paths = {role: f"{prefix}{part.name}" for role, part in mlp.submodules.items()}
    if isinstance(mlp, components.JointGateUpMLPBridge):
        fused = f"{prefix}gate_up_proj"
        yield "mlp.hook_pre", fused, lambda _, output: output.chunk(2, -1)[0]
        yield "mlp.hook_pre_linear", fused, lambda _, output: output.chunk(2, -1)[1]
    elif "gate" in paths:
        yield "mlp.hook_pre", paths["gate"], lambda _, output: output
        yield "mlp.hook_pre_linear", paths["in"], lambda _, output: output
    if "out" in paths:
        yield "mlp.hook_post", paths["out"], lambda inputs, _: inputs[0]

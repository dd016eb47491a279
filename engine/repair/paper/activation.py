"""The paper's repair, Algorithm 2, and its fixed-factor baseline."""

from dataclasses import dataclass
from functools import cached_property
from itertools import product

import numpy as np
import torch
from torch import Tensor, nn

from glitchprober.engine.detect.features import FeatureReader, available_features
from glitchprober.engine.errors import InputError
from glitchprober.engine.model.hook_points import HookPoints
from glitchprober.engine.records.vocabulary import Verdict
from glitchprober.engine.repair.method import Method
from glitchprober.engine.repair.paper.neurons import Adjustment, NeuronPatch
from glitchprober.engine.repair.patch import Patch
from glitchprober.engine.runs.fixes import Repair, tokens_to_fix
from glitchprober.engine.runs.folder import Arrays, pack, unpack
from glitchprober.engine.steps import Steps

KINDS = ("gate", "data")
# Tried for whichever constant the user leaves open. The authors' values are 25, 0.5, 2 and 0.
GRID = {"k1": (0, 25), "b1": (0, 0.5, 1.5), "k2": (0, 2), "b2": (0, 1.25, 1.6, 4)}
MOST_CALIBRATION = 96
NEAR_ZERO = 0.01  # equation 10 leaves out neurons whose normal activation is smaller

Factors = dict[str, float]  # "beta gate", "alpha data" and so on


@dataclass(frozen=True)
class Statistics:
    """[neurons] each, over a set of tokens."""

    mean: Tensor
    active_share: Tensor


class ActivationMethod(Method):
    def prepare(self, tokens: list[int]) -> Steps[None]:
        if not self.fix.run.read(self.fix.file("neurons")):
            yield from self._calibrate()
        about = unpack(self._stored["about"])
        self.calibration, self.parameters = about["calibration"], about["parameters"]

    def repair(self, block: list[int]) -> Steps[list[Repair]]:
        yield
        return [Repair(token) for token in block]  # the same hooks serve every token

    def patch(self, repairs: list[Repair]) -> Patch:
        factors = unpack(self._stored["about"])["parameters"]
        return self._patch([repair.id for repair in repairs], self._stored, factors)

    def _calibrate(self) -> Steps[None]:
        results, settings = self.setup.results, self.settings
        random = np.random.default_rng(settings.seed)
        normal = random.permutation(np.flatnonzero(results.verdicts == Verdict.normal))
        failing = random.permutation(
            tokens_to_fix(results, settings.model_copy(update={"ids": None}))
        )
        if not len(normal) or not len(failing):
            raise InputError(
                f"{settings.method} compares normal tokens with {settings.tokens} ones, and this "
                "run lacks one kind. Scan more tokens, or use --method embedding."
            )
        normal = normal[: max(1, round(settings.sample_rate * len(normal)))]
        failing = failing[
            : np.clip(int(settings.calibration_share * len(failing)), 1, MOST_CALIBRATION)
        ]
        usual = yield from self._statistics(normal.tolist())
        broken = yield from self._statistics(failing.tolist())

        sets = {}
        for name, statistics in usual.items():
            sets[f"up/{name}"] = (statistics.active_share > settings.active_share).cpu().numpy()
            sets[f"down/{name}"] = (statistics.active_share == 0).cpu().numpy()
        gaps = {kind: _gaps(names, usual, broken, sets) for kind, names in self._names.items()}
        parameters = yield from self._choose(gaps, sets, failing.tolist())
        for kind, (delta_up, delta_down) in gaps.items():
            parameters |= {f"delta up {kind}": delta_up, f"delta down {kind}": delta_down}
            for way in ("up", "down"):
                count = sum(int(sets[f"{way}/{name}"].sum()) for name in self._names[kind])
                parameters[f"neurons {way} {kind}"] = count
        about = {"calibration": sorted(failing.tolist()), "parameters": parameters}
        self.fix.run.write(self.fix.file("neurons"), about=pack(about), **sets)

    def _choose(
        self, gaps: dict[str, tuple[float, float]], sets: Arrays, tokens: list[int]
    ) -> Steps[Factors]:
        """The constants that repair most of the calibration tokens; of equals, the first."""
        settings = self.settings
        candidates: dict[tuple[float, ...], Factors] = {}
        given = {name: getattr(settings, name) for name in GRID}
        least_alpha = settings.alpha_min or (2.0 if settings.variant == "authors" else 1.0)
        for k1, b1, k2, b2 in product(*(GRID[n] if v is None else [v] for n, v in given.items())):
            factors = {}
            for kind, (up, down) in gaps.items():
                down = abs(down) if settings.variant == "authors" else down
                factors[f"beta {kind}"] = min(
                    max(k1 * up + b1, settings.beta_min), settings.beta_max
                )
                factors[f"alpha {kind}"] = min(max(k2 * down + b2, least_alpha), settings.alpha_max)
            constants = {"k1": k1, "b1": b1, "k2": k2, "b2": b2}
            candidates.setdefault(tuple(factors.values()), constants | factors)
        scores: list[int] = []
        for factors in candidates.values():
            self.setup.job.stage("calibrate", len(scores), len(candidates))
            patch = self._patch(tokens, sets, factors)
            outcomes = yield from self.setup.test(self.setup.manifest.probe, tokens, patch)
            scores.append(sum(outcome.passed for outcome in outcomes.values()))
        self.setup.job.stage("calibrate", len(scores), len(scores))
        return list(candidates.values())[int(np.argmax(scores))]

    def _statistics(self, tokens: list[int]) -> Steps[dict[str, Statistics]]:
        """At the last position of the scan's prompt, in the first forward pass."""
        model, probe = self.model, self.setup.manifest.probe
        points = HookPoints(model.module, self.setup.manifest.key_layers)
        if self.settings.variant == "authors":  # they read the gate before its activation
            points.activation = nn.Identity()
        names = [name for names in self._names.values() for name in names]
        sums: dict[str, Tensor] = {}

        def sink(_: str, name: str, values: Tensor) -> None:
            both = torch.stack([values.float().sum(0), (values > self.settings.threshold).sum(0)])
            sums[name] = both.to(model.device) + sums.get(name, 0)

        for done in FeatureReader(points, names, ["last"], probe).read_all(model, tokens, sink):
            self.setup.job.stage("calibrate", done, len(tokens))
            yield
        return {name: Statistics(*(both / len(tokens))) for name, both in sums.items()}

    def _patch(self, ids: list[int], sets: Arrays, factors: Factors) -> Patch:
        adjustments = {
            name: Adjustment(
                torch.from_numpy(sets[f"up/{name}"]).to(self.model.device),
                torch.from_numpy(sets[f"down/{name}"]).to(self.model.device),
                factors[f"beta {kind}"],
                factors[f"alpha {kind}"],
            )
            for kind, names in self._names.items()
            for name in names
        }
        return NeuronPatch(self.model, ids, self._points, adjustments, self.settings)

    @cached_property
    def _stored(self) -> Arrays:
        return self.fix.run.require(self.fix.file("neurons"))

    @cached_property
    def _points(self) -> HookPoints:
        return HookPoints(self.model.module, self.setup.manifest.key_layers)

    @cached_property
    def _names(self) -> dict[str, list[str]]:
        layers = self.setup.manifest.key_layers
        names = {kind: available_features(self._points, layers, kind) for kind in KINDS}
        if not names["gate"]:
            raise InputError(
                f"{self.settings.method} adjusts the MLP in the key layers, and this architecture "
                "has none that can be hooked. Use --method embedding."
            )
        return {kind: found for kind, found in names.items() if found}


class RuleMethod(ActivationMethod):
    """The same neurons with fixed factors. It is scored on the same tokens, to compare."""

    def _choose(
        self, gaps: dict[str, tuple[float, float]], sets: Arrays, tokens: list[int]
    ) -> Steps[Factors]:
        yield
        return {f"{n} {kind}": v for kind in gaps for n, v in (("beta", 1.5), ("alpha", 4.0))}


def _gaps(
    names: list[str], usual: dict[str, Statistics], broken: dict[str, Statistics], sets: Arrays
) -> tuple[float, float]:
    """ΔAct↑ and ΔAct↓: equations 9 and 10, over all key layers."""
    normal, glitch = (
        torch.cat([side[name].mean for name in names]).cpu().numpy() for side in (usual, broken)
    )
    up, down = (np.concatenate([sets[f"{way}/{name}"] for name in names]) for way in ("up", "down"))
    down &= abs(normal) > NEAR_ZERO
    return (
        float((normal[up] - glitch[up]).mean()) if up.any() else 0.0,
        float((glitch[down] / normal[down]).mean()) if down.any() else 1.0,
    )

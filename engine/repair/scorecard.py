"""Scores a repair on probes, tokens and text that it was not tuned on."""

import time

import numpy as np

from glitchprober.engine.records.probe import Probe
from glitchprober.engine.records.vocabulary import Verdict
from glitchprober.engine.repair import losses
from glitchprober.engine.repair.method import Method
from glitchprober.engine.repair.patch import Patch
from glitchprober.engine.repair.real_text import real_texts
from glitchprober.engine.repair.setup import RepairSetup
from glitchprober.engine.runs.fixes import Repair
from glitchprober.engine.runs.scorecards import Harm, LeftAlone, PassRates, Scorecard
from glitchprober.engine.steps import Steps

NORMAL_TOKENS, FEWEST_COMPARED = 200, 50


def score(method: Method, repairs: list[Repair], patch: Patch) -> Steps[Scorecard]:
    setup, results = method.setup, method.setup.results
    manifest, undertrained = setup.manifest, results.undertrained
    is_askable = results.tested  # no probe asks for a control token
    targets = sorted({r.id for r in repairs if is_askable[r.id]} - set(method.calibration))
    patched = sorted(set(targets) & set(patch.ids))
    random = np.random.default_rng(method.settings.seed + 1)
    normal = random.permutation(np.flatnonzero(results.verdicts == Verdict.normal))
    normal_ids = normal[:NORMAL_TOKENS].tolist()
    to_compare = normal_ids[: max(FEWEST_COMPARED, len(patched))]  # on the held-out probes
    probes = manifest.probes
    samples = losses.samples(setup, real_texts("score"), patch.ids, patch.acts_on_all_text)
    parts = len(probes) + len(samples)

    held_out, repair_rate = [], None
    for number, probe in enumerate(probes):
        setup.job.stage("score", number, parts)
        before = yield from _original(setup, probe, patched + to_compare)
        after = yield from _passing(setup, probe, targets, patch)
        if probe is manifest.probe:
            repair_rate = _share(after, targets)
        if targets and (probe is not manifest.probe or manifest.controls[0].fit):
            held_out.append(
                PassRates(
                    probe=probe.name,
                    before=_share(before, patched) or 0,
                    after=_share(after, patched) or 0,
                    normal=_share(before, to_compare),
                    after_all=_share(after, targets) or 0,
                    after_undertrained=_share(after, [t for t in targets if undertrained[t]]),
                )
            )
    intact = _share((yield from _passing(setup, manifest.probe, normal_ids, patch)), normal_ids)
    harms: dict[str, Harm] = {}
    for name, sample in samples.items():
        setup.job.stage("score", len(probes) + len(harms), parts)
        harms[name] = yield from losses.harm(setup, patch, sample)
    setup.job.stage("score", parts, parts)

    occurrences = sum(harm.occurrences for harm in harms.values())
    rise = sum(harm.after_patch_nats * harm.occurrences for harm in harms.values())
    return Scorecard(
        method=method.settings.method,
        created=time.time(),
        settings=method.settings,
        patched=patch.ids,
        tokens=[repair.score for repair in repairs if repair.score],
        skipped=[LeftAlone(id=token, reason=why) for token, why in method.plan.skipped.items()],
        left_alone=[LeftAlone(id=r.id, reason=r.reason) for r in repairs if r.reason],
        calibration=method.calibration,
        held_out=held_out,
        repair_rate=repair_rate,
        normal_broken=None if intact is None else 1 - intact,
        harm=Harm(
            loss_ratio=max(harm.loss_ratio for harm in harms.values()),
            after_patch_nats=rise / max(occurrences, 1),
            occurrences=occurrences,
        ),
        harm_by_text=harms,
        parameters=method.parameters,
    )


def _original(setup: RepairSetup, probe: Probe, ids: list[int]) -> Steps[set[int]]:
    """Tokens that pass without a patch. The scan has already asked many of them."""
    evidence = ((t, each) for t in ids for each in setup.results.evidence(t))
    known = {token: passed for token, (asked, _, passed) in evidence if asked is probe}
    unknown = [token for token in ids if token not in known]
    passing = yield from _passing(setup, probe, unknown, Patch(setup.model, []))
    return passing | {token for token, passed in known.items() if passed}


def _passing(setup: RepairSetup, probe: Probe, ids: list[int], patch: Patch) -> Steps[set[int]]:
    outcomes = yield from setup.test(probe, ids, patch)
    return {token for token, outcome in outcomes.items() if outcome.passed}


def _share(passing: set[int], ids: list[int]) -> float | None:
    return len(passing.intersection(ids)) / len(ids) if ids else None

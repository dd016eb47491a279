"""The paper's tables for one model. Each part is an ordinary scan or fix, or is checkpointed in
the run that gives the truth, so the same command again resumes."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from pydantic import BaseModel, JsonValue

from glitchprober.engine.backends.local import LocalBackend
from glitchprober.engine.commands.fix import fix
from glitchprober.engine.commands.fix_request import FixRequest
from glitchprober.engine.commands.scan import scan
from glitchprober.engine.errors import InputError
from glitchprober.engine.jobs.job import Job
from glitchprober.engine.model import hardware
from glitchprober.engine.model.language_model import LanguageModel
from glitchprober.engine.probes.control import ControlCheck
from glitchprober.engine.probes.prompts import compile_probe
from glitchprober.engine.repair.fixing import METHODS
from glitchprober.engine.repair.patch import Patch
from glitchprober.engine.repair.setup import RepairSetup
from glitchprober.engine.runs.fixes import Fix
from glitchprober.engine.runs.metrics import Confusion
from glitchprober.engine.runs.results import Results
from glitchprober.engine.runs.studies import Evaluation, Row
from glitchprober.engine.settings import (
    EXECUTION_SETTINGS,
    EvaluationSettings,
    FixSettings,
    MethodName,
    Settings,
    StrategyName,
)
from glitchprober.engine.steps import Steps
from glitchprober.engine.study import ablations, detection
from glitchprober.engine.study.projections import Projections
from glitchprober.profiles.probe import TASK_PROBES, load_probe

# Those that hold least come first, since a process keeps memory that it has once had.
STRATEGIES: tuple[StrategyName, ...] = (
    "magikarp",
    "random",
    "exhaustive",
    "hunter",
    "paper",
    "full",
)
REPAIRS: tuple[MethodName, ...] = ("rule", "activation", "finetune", "split", "embedding")
TIMED_TOKENS = 256


class _Notes(BaseModel):
    """Small results that took a while."""

    values: dict[str, JsonValue] = {}


class Evaluator:
    def __init__(self, model: str, scan: Settings, settings: EvaluationSettings, job: Job) -> None:
        self._name, self._scan, self._settings, self._job = model, scan, settings, job
        self._seeds = [(scan.seed + n) % 2**32 for n in range(settings.seeds)]
        self._tables: dict[str, list[Row]] = {}

    def steps(self) -> Steps[None]:
        wants, runs = self._settings.wants, {}
        if wants(8):  # a mistyped task is refused before the hours of work
            from glitchprober.engine.study.tasks import task_manager

            with task_manager(self._settings):
                yield
        for strategy in STRATEGIES if wants(2, 3) else STRATEGIES[-1:]:
            runs[strategy] = yield from self._scanned(strategy=strategy)
        self._truth = runs["full"]  # it tests every token, and is the run that users already have
        model = yield from self._own_truth()
        if wants(1):
            self._tables["model"] = [_facts(model, self._truth)]
        if wants(2, 3, 4, 6, 7):
            projections = Projections(model, self._truth, self._seeds, self._job)
            yield from projections.compute()
            costs = yield from self._noted("costs", partial(self._costs, model))
            fits = None
            if projections.by_seed:
                fits = ablations.Ablations(self._truth, projections, costs, self._job)
                yield from self._ablate(fits)
            if wants(2, 3):
                yield from self._detect(model, runs, projections, fits)
                yield from self._other_tasks(runs["exhaustive"])
        if wants(5):
            yield from self._repair()
        if wants(8):
            yield from self._skills()
        model = yield from self._own_truth()
        evaluation = Evaluation(
            model=self._truth.manifest.model,
            probe=self._truth.manifest.probe.name,
            device=f"{hardware.describe_device(model.device)}, {model.dtype}",
            tables=self._tables,
        )
        self._truth.run.write_record("evaluation", evaluation)

    def _detect(
        self,
        model: LanguageModel,
        runs: dict[StrategyName, Results],
        projections: Projections,
        fits: ablations.Ablations | None,
    ) -> Steps[None]:
        """The first seed's figures and all costs are those of real runs."""
        truth, paper = self._truth, runs["paper"]
        found = {name: [detection.against(truth, run.failed)] for name, run in runs.items()}
        found["random"] = detection.random_draws(truth, self._seeds[0])
        sample = [
            t for block in paper.manifest.blocks if block.stage == "sample" for t in block.ids
        ]
        bare = [detection.without_sample(found["paper"][0], int(truth.failed[sample].sum()))]
        for variant in projections.by_seed[1:]:
            if fits and (fit := (yield from fits.fit(variant))):
                found["paper"].append(fit.validated)
                bare.append(detection.without_sample(fit.validated, fit.sample_failures))
        for seed in self._seeds[1:]:
            cells = yield from self._noted(f"hunt {seed}", partial(self._hunt, model, seed))
            found["hunter"].append(Confusion(*cells))
        rows: list[Row] = []
        for name, run in runs.items():
            cost = run.read_cost().model_dump() | {"tested": int(run.tested.sum())}
            rows.append({"strategy": name} | cost | detection.summarise(found[name]))
            if name == "paper":
                label = "paper, without the sample's failures"
                rows.append({"strategy": label} | cost | detection.summarise(bare))
        self._tables["detection"] = rows

    def _hunt(self, model: LanguageModel, seed: int) -> Steps[list[int]]:
        self._job.stage("hunt")
        confusion = yield from detection.replayed_hunt(model, self._truth, seed)
        return list(vars(confusion).values())

    def _other_tasks(self, repetition: Results) -> Steps[None]:
        """The three tasks of the paper's exhaustive search. One that the model cannot do on
        common words is not run."""
        rows = [
            _task_row(
                repetition.manifest.probe.name, repetition.manifest.controls[0].rate, repetition
            )
        ]
        for name in TASK_PROBES:
            yield from self._own_truth()
            rate, is_fit = yield from self._noted(f"control {name}", partial(self._control, name))
            run = (yield from self._scanned(strategy="exhaustive", probe=name)) if is_fit else None
            rows.append(_task_row(name, rate, run))
        self._tables["exhaustive_tasks"] = rows

    def _control(self, probe: str) -> Steps[list[Any]]:
        model, vocabulary = (yield from self._own_truth()), self._truth.vocabulary
        make = LocalBackend(model, self._job, self._scan.batch_size, vocabulary).decoder
        check = ControlCheck(vocabulary, lambda spec: make(compile_probe(spec, model)), self._job)
        yield from check.main_probe(load_probe(probe), required=False)
        return [check.controls[0].rate, check.controls[0].fit]

    def _ablate(self, fits: ablations.Ablations) -> Steps[None]:
        wants, tables = self._settings.wants, self._tables
        if wants(4):
            tables["parts"] = yield from fits.parts()
        if wants(6):
            tables["features"] = yield from fits.features_and_svms()
        if wants(7):
            tables["sample_rate"] = yield from fits.sweep("sample_rate", ablations.SAMPLE_RATES)
            tables["components"] = yield from fits.sweep("components", ablations.COMPONENTS)

    def _costs(self, model: LanguageModel) -> Steps[list[float]]:
        truth, costs = self._truth, []
        backend = LocalBackend(model, self._job, self._scan.batch_size, truth.vocabulary)
        decoder = backend.ready_decoder(truth.manifest.probe)
        for group in (truth.tested & ~truth.failed, truth.failed):
            ids = np.random.default_rng(0).permutation(np.flatnonzero(group))
            ids = ids[: max(TIMED_TOKENS, decoder.batching.first_pass)]
            started = time.monotonic()
            yield from decoder.test(ids.tolist())
            costs.append((time.monotonic() - started) / max(len(ids), 1))
        return costs

    def _repair(self) -> Steps[None]:
        rows: list[Row] = []
        for method in REPAIRS:
            fix = yield from self._fixed(method=method)
            if card := fix and fix.read_scorecard():
                rates = {f"after {r.probe}": r.after_all for r in card.held_out}
                rows.append(
                    {"method": method, "patched": len(card.patched)}
                    | card.model_dump(include={"repair_rate", "normal_broken"})
                    | card.harm.model_dump()
                    | rates
                )
        self._tables["repair"] = rows

    def _skills(self) -> Steps[None]:
        from glitchprober.engine.study import tasks

        fixes: dict[str, Fix | None] = {}
        fixes["embedding"] = yield from self._fixed(method="embedding")
        fixes["activation, always on"] = yield from self._fixed(method="activation", always_on=True)
        fixes["finetune"] = yield from self._fixed(method="finetune")
        model = yield from self._own_truth()
        patches = {"original": ("", Patch(model, []))}
        patches |= {name: (fix.name, self._patch(model, fix)) for name, fix in fixes.items() if fix}
        rows: dict[tuple[str, str], Row] = {}
        with tasks.task_manager(self._settings) as manager:

            def scores(patch: Patch, task: str) -> Steps[dict[str, float]]:
                self._job.stage("tasks")
                yield
                return tasks.score(patch, task, manager, self._settings)

            for task in self._settings.task_names:
                for name, (fix_name, patch) in patches.items():
                    key = f"{task} {self._settings.limit} {self._settings.task_folder} {fix_name}"
                    found = yield from self._noted(key, partial(scores, patch, task))
                    for metric, value in found.items():
                        rows.setdefault((task, metric), {"task": task, "metric": metric})[name] = (
                            value
                        )
        self._tables["skills"] = list(rows.values())

    def _patch(self, model: LanguageModel, fix: Fix) -> Patch:
        plan, repairs = fix.read_plan(), fix.read_repairs("settled")
        assert plan and repairs is not None
        method = METHODS[plan.settings.method](
            RepairSetup(model, self._truth, [], self._job), fix, plan
        )
        return method.patch([repair for repair in repairs if not repair.reason])

    def _scanned(self, **changes: str) -> Steps[Results]:
        self._job.start_over()
        self._job.note(f"Scan: {', '.join(changes.values())}")
        settings = self._scan.model_copy(update=changes)
        return Results((yield from scan(self._name, settings, False, self._job)))

    def _fixed(self, **changes: Any) -> Steps[Fix | None]:
        """None, with a note, where the method does not suit the model or the run."""
        self._job.start_over()
        self._job.note(f"Fix: {changes['method']}")
        settings = FixSettings(tokens=self._settings.tokens, **changes)
        execution = self._scan.model_dump(include=EXECUTION_SETTINGS)
        try:
            return (yield from fix(self._truth.run, FixRequest(settings), execution, self._job))
        except InputError as error:
            self._job.note(f"Left out {settings.method}: {error}")
            return None

    def _own_truth(self) -> Steps[LanguageModel]:
        if self._job.run is not self._truth.run:
            self._job.start_over()
            self._job.require(self._truth.run)
        return (yield from self._job.models.load_for_run(self._truth.run, self._scan, self._job))

    def _noted(self, key: str, compute: Callable[[], Steps[Any]]) -> Steps[Any]:
        run = self._truth.run
        notes = run.read_record("evaluation/notes", _Notes) or _Notes()
        if key not in notes.values:
            notes.values[key] = yield from compute()
            run.write_record("evaluation/notes", notes)
        return notes.values[key]


def _facts(model: LanguageModel, truth: Results) -> Row:
    config = model.config
    return {
        "parameters": model.module.num_parameters(),
        "vocabulary": model.rows,
        "layers": config.num_hidden_layers,
        "intermediate_size": getattr(config, "intermediate_size", None)
        or getattr(config, "n_inner", None)
        or (4 * config.hidden_size if hasattr(config, "n_inner") else None),
        "heads": config.num_attention_heads,
        "tested": int(truth.tested.sum()),
        "failed": int(truth.failed.sum()),
    }


def _task_row(name: str, control_rate: float, run: Results | None) -> Row:
    failed, seconds = (int(run.failed.sum()), run.read_cost().seconds) if run else (None, None)
    return {"probe": name, "control_rate": control_rate, "failed": failed, "seconds": seconds}

"""Table 8: what a repair does to the model's skills, through lm-evaluation-harness."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from copy import deepcopy
from functools import wraps
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import lm_eval
import torch
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager

from glitchprober.engine.errors import InputError, first_line
from glitchprober.engine.repair.patch import Patch
from glitchprober.engine.settings import EvaluationSettings
from glitchprober.profiles.reading import typed_path

BATCH = 8
# The harness has HumanEval with one greedy answer or 64 sampled ones. The paper has pass@5.
PASS_AT_5 = """
include: {folder}/humaneval_64.yaml
task: humaneval_5
repeats: 5
metric_list:
  - metric: !function lm_eval.tasks.humaneval.utils.pass_at_k
    aggregation: mean
    higher_is_better: true
    k: [5]
"""


@contextmanager
def task_manager(settings: EvaluationSettings) -> Iterator[Any]:
    """One that knows all of `settings.tasks`."""
    if settings.run_model_code:
        os.environ["HF_ALLOW_CODE_EVAL"] = "1"
    folders = [typed_path(settings.task_folder)] if settings.task_folder else []
    with TemporaryDirectory() as own:
        humaneval = Path(lm_eval.__file__).parent / "tasks" / "humaneval"
        Path(own, "humaneval_5.yaml").write_text(PASS_AT_5.format(folder=humaneval), "utf-8")
        manager = TaskManager(include_path=[own, *folders], include_defaults=False)
        if not set(settings.task_names) <= set(manager.all_tasks):  # indexing its own takes long
            manager = TaskManager(include_path=[own, *folders])
        if unknown := [name for name in settings.task_names if name not in manager.all_tasks]:
            raise InputError(
                f"lm-evaluation-harness has no task '{unknown[0]}'. For one of your own, name the "
                "folder of its YAML file with --task-folder."
            )
        yield manager


def score(patch: Patch, task: str, manager: Any, settings: EvaluationSettings) -> dict[str, float]:
    """By metric. The patch acts at every position."""
    module: Any = patch.model.module
    stock = module.forward

    def forward(input_ids: torch.Tensor, **options: Any) -> Any:
        with patch.applied(torch.ones_like(input_ids, dtype=torch.bool), input_ids.shape[1]):
            return stock(input_ids, **options)

    module.forward = wraps(stock)(forward)  # `generate` reads the signature
    try:
        with redirect_stdout(sys.stderr):
            report = lm_eval.simple_evaluate(
                HFLM(module, tokenizer=deepcopy(patch.model.tokenizer), batch_size=BATCH),
                tasks=[task],
                task_manager=manager,
                limit=settings.limit,
                bootstrap_iters=0,
                log_samples=False,
                confirm_run_unsafe_code=settings.run_model_code,
            )
    except (OSError, ValueError) as error:
        raise InputError(f"The harness cannot run {task}: {first_line(error)}") from error
    finally:
        module.forward = stock
    return {
        name.removesuffix(",none"): float(value)
        for name, value in report["results"][task].items()
        if "," in name and "_stderr" not in name
    }

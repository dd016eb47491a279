"""What the commands and the app ask of this package. Nothing heavy loads until a job needs it."""

from importlib.util import find_spec

from glitchprober.engine.commands.existing import Typed, execution_settings
from glitchprober.engine.errors import InputError
from glitchprober.engine.jobs.job import Job
from glitchprober.engine.runs.folder import Run
from glitchprober.engine.runs.results import Results
from glitchprober.engine.runs.studies import read_study
from glitchprober.engine.settings import EvaluationSettings, Settings, StudySettings
from glitchprober.engine.steps import Steps

FEWEST_TOKENS = 4


def study(run: Run, settings: StudySettings, execution: Typed, job: Job) -> Steps[None]:
    """Compares failed and normal tokens in every layer, unless the run holds that comparison."""
    job.update(model=run.manifest.model)
    results = Results(run)
    failures, normal = int(results.failed.sum()), results.counts["normal"]
    if (count := min(settings.tokens, failures, normal)) < FEWEST_TOKENS:
        raise InputError(
            f"A study needs {FEWEST_TOKENS} failed and {FEWEST_TOKENS} normal tokens, and "
            f"{run.name} has {failures} and {normal}. Scan more tokens."
        )
    if (stored := read_study(run)) and (stored.tokens, stored.run_failures) == (count, failures):
        job.update(run=str(run.path))
        return
    job.require(run)
    job.stage("load")
    yield
    from glitchprober.engine.study import layers

    found = yield from layers.study(results, count, execution_settings(run, execution), job)
    run.write_record("study", found)


def evaluate(model: str, scan: Settings, settings: EvaluationSettings, job: Job) -> Steps[None]:
    """Ends on the run that gives the truth, which then holds the tables."""
    if settings.wants(8):
        if not find_spec("lm_eval"):
            raise InputError("Table 8 needs lm-evaluation-harness: install glitchprober[tasks].")
        if "humaneval" in settings.tasks and not settings.run_model_code:
            raise InputError(
                "HumanEval runs code that the model writes, on this machine. Add --run-model-code "
                "in a sandbox, or leave it out of --tasks."
            )
    job.stage("load")
    yield
    from glitchprober.engine.study.evaluation import Evaluator

    yield from Evaluator(model, scan, settings, job).steps()

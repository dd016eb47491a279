"""Puts a question to the console."""

from glitchprober.engine.commands.existing import Typed, execution_settings
from glitchprober.engine.errors import InputError
from glitchprober.engine.jobs.job import Job
from glitchprober.engine.records.console import Answer, Question
from glitchprober.engine.records.diagnosis import Likeness
from glitchprober.engine.runs.results import Results
from glitchprober.engine.steps import Steps
from glitchprober.profiles.probe import SLOT, ProbeSpec, load_probe

FREE_REPLY_TOKENS = 32


def ask(
    results: Results, question: Question, execution: Typed, answers: list[Answer], job: Job
) -> Steps[None]:
    """Appends the answer to `answers` each time that it grows. It takes no lock, so it works
    beside any other job."""
    manifest, spec = results.manifest, None
    if question.prompt is not None:
        if question.prompt.count(SLOT) != 1:
            raise InputError(f"A prompt needs {SLOT} exactly once, where the token goes.")
        spec = ProbeSpec(
            name="prompt",
            template=question.prompt,
            chat=question.chat,
            max_new_tokens=FREE_REPLY_TOKENS,
        )
    elif question.probe and question.probe not in [probe.name for probe in manifest.probes]:
        spec = load_probe(question.probe)
    settings = execution_settings(results.run, execution)
    job.stage("load")
    yield
    from glitchprober.engine.console import answering

    yield from answering.answer(results, question, spec, settings, answers.append, job)


def look_closer(results: Results, token: int, execution: Typed, job: Job) -> Steps[Likeness]:
    yield
    from glitchprober.engine.backends.local import LocalBackend
    from glitchprober.engine.diagnose.likeness import Likenesses

    settings = execution_settings(results.run, execution)
    model = yield from job.models.load_for_run(results.run, settings, job)
    return Likenesses(LocalBackend(model, job, stored=results.vocabulary)).of([token])[token]


def unload(job: Job) -> Steps[None]:
    job.models.clear()
    yield

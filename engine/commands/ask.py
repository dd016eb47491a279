"""Puts a question to the console."""

import time
from collections.abc import Callable, Mapping
from contextlib import closing
from pathlib import Path

from glitchprober.engine.errors import InputError, JobError, NothingToSave
from glitchprober.engine.model.source import Source, resolve
from glitchprober.engine.jobs.progress import Progress
from glitchprober.engine.runs import catalog
from glitchprober.engine.runs.destination import check_destination, is_saved
from glitchprober.engine.runs.fixes import Fix, PendingFix
from glitchprober.engine.runs.folder import Run
from glitchprober.engine.runs.results import Results
from glitchprober.engine.settings import EXECUTION_SETTINGS, Settings, make_settings
from glitchprober.engine.steps import POLL_SECONDS, Steps
from glitchprober.engine.records.console import Answer, Question
from glitchprober.engine.jobs.job import Interrupted, Job
from glitchprober.profiles.probe import SLOT, ProbeSpec, load_probe
from glitchprober.profiles.reading import typed_path

from glitchprober.engine.commands.existing import Typed, execution_settings, follow, watch

FREE_REPLY_TOKENS = 32


def ask(results: Results, question: Question, execution: Typed, answers: list[Answer], job: Job) -> Steps[None]:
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


def unload(job: Job) -> Steps[None]:
    job.models.clear()
    yield

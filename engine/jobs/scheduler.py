"""The engine thread, which takes the steps of the submitted jobs. Only it touches the model."""

import threading

from glitchprober.engine.jobs.job import Job, Work
from glitchprober.engine.jobs.model_cache import ModelCache
from glitchprober.engine.steps import Steps


class Scheduler:
    """The thread lasts while there are jobs, and the model cache lasts beyond them.

    The newest job goes first, so a question from the console is answered between two forward
    passes of a scan.
    """

    def __init__(self) -> None:
        self.models = ModelCache()
        self._steps: dict[Job, Steps[None]] = {}  # oldest first
        self._mutex = threading.Lock()

    def submit(self, work: Work) -> Job:
        job = Job(self.models)
        with self._mutex:
            if not self._steps:
                threading.Thread(target=self._run, name="engine", daemon=True).start()
            self._steps[job] = job.execute(work)
        return job

    def _run(self) -> None:
        while True:
            with self._mutex:
                stopping = [job for job in self._steps if job.is_stopping]
                job = (stopping or list(self._steps))[-1]
            try:
                next(self._steps[job])
            except StopIteration:
                with self._mutex:
                    del self._steps[job]
                    if not self._steps:
                        return

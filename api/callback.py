"""A callback for transformers' Trainer, and for those built on it."""

import inspect
import sys
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import transformers
from torch.utils.data import IterableDataset
from tqdm.auto import tqdm
from transformers.trainer_callback import CallbackHandler

from glitchprober.engine.commands.training import TrainingWatch
from glitchprober.engine.errors import InputError, JobError
from glitchprober.engine.escapes import printable
from glitchprober.engine.model.source import InMemory
from glitchprober.engine.records.allowing import as_allow_options
from glitchprober.engine.records.diagnosis import Finding
from glitchprober.gp_tui.text.summary import finding_lines
from glitchprober.running import require_no_problems, run_job

COLLATED_EXAMPLES, MOST_EXAMPLES = 64, 20_000


class FindingsError(Exception):
    """Training was stopped before its first step."""

    def __init__(self, findings: list[Finding]) -> None:
        super().__init__("\n".join(["Training would go wrong.", *finding_lines(findings)]))
        self.findings = findings


class TrainerCallback(transformers.TrainerCallback):
    """Runs `doctor` before the first step, and raises `FindingsError` if it finds an error. At each
    save, it logs whether the model stops and how many rows have drifted."""

    def __init__(self, allow: Iterable[int | str] = (), tokenizer: Any = None) -> None:
        """`tokenizer` is needed if the Trainer has no `processing_class`."""
        self._allow = as_allow_options(allow)
        self._tokenizer = tokenizer
        self._watch: TrainingWatch | None = None
        self.findings: list[Finding] = []  # of the latest check

    def on_train_begin(self, args: Any, state: Any, control: Any, **trainer: Any) -> None:
        if not state.is_world_process_zero:
            return
        processor = trainer["processing_class"]
        tokenizer = self._tokenizer or getattr(processor, "tokenizer", processor)
        if tokenizer is None:
            raise InputError("Give the Trainer a processing_class, or this callback a tokenizer.")
        watch = TrainingWatch(InMemory(trainer["model"], tokenizer), self._allow)
        examples = _examples(trainer["train_dataloader"])
        report = run_job(partial(watch.before, examples), not args.disable_tqdm, notes=False)
        self._watch, self.findings = watch, report.findings
        if report.errors:
            raise FindingsError(report.errors)
        require_no_problems(report.problems)
        _say([*finding_lines(report.findings), *report.untested])
        _log({"warnings": len(report.findings)}, args, state, control)

    def on_save(self, args: Any, state: Any, control: Any, **trainer: Any) -> None:
        if self._watch is None:
            return
        try:
            check = run_job(self._watch.at_save, progress=False, notes=False)
        except (InputError, JobError) as error:  # a check must not cost the training so far
            _say([f"This checkpoint was not checked. {error}"])
            return
        self.findings = check.findings
        _say(finding_lines(check.findings))
        _log(check.figures, args, state, control)


def _examples(loader: Any) -> Iterator[Any] | None:
    """Without the loader's own iterator, which would change the order of training."""
    dataset = loader.dataset
    if isinstance(dataset, IterableDataset) or not hasattr(dataset, "__len__"):
        _say(["The data is a stream, which reading might use up."])
        return None
    if len(dataset) > MOST_EXAMPLES:
        _say([f"{MOST_EXAMPLES:,} examples are read. `glitchprober doctor MODEL FILE` reads all."])
    return _read(dataset, loader.collate_fn)


def _read(dataset: Any, collate: Any) -> Iterator[Any]:
    """Some go through the collator, since that is where labels are masked."""
    places = range(len(dataset))[:: -(-len(dataset) // MOST_EXAMPLES) or 1]
    collated = places[:: len(places) // COLLATED_EXAMPLES + 1]
    for place in places:
        example = dataset[place]
        if place in collated or "input_ids" not in example:
            example = collate([example])
        fields = {name: example[name] for name in ("input_ids", "labels") if name in example}
        if place not in collated:
            fields.pop("labels", None)
        yield {name: ids if isinstance(ids, list) else ids.tolist() for name, ids in fields.items()}


def _say(lines: list[str]) -> None:
    for line in lines:
        tqdm.write(f"glitchprober: {printable(line)}", file=sys.stderr)


def _log(figures: dict[str, float], args: Any, state: Any, control: Any) -> None:
    """As `Trainer.log` does. A callback is not handed its Trainer, only called by its handler."""
    logs = {f"glitchprober/{name}": value for name, value in figures.items()}
    state.log_history.append(logs | {"step": state.global_step})
    frame = inspect.currentframe()
    while frame and not isinstance(frame.f_locals.get("self"), CallbackHandler):
        frame = frame.f_back
    if frame:
        frame.f_locals["self"].on_log(args, state, control, logs)

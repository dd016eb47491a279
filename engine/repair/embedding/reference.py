"""Reads tokens' rows from a related model's files, without loading that model."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from glitchprober.engine.errors import InputError
from glitchprober.engine.model.checkpoint_files import load_tokenizer
from glitchprober.engine.model.download import download
from glitchprober.engine.model.embeddings import Embeddings
from glitchprober.engine.model.files import explained
from glitchprober.engine.model.indicator import embedding_indicator, looks_untrained
from glitchprober.engine.model.language_model import LanguageModel
from glitchprober.engine.model.source import Source, resolve
from glitchprober.engine.model.tokens import was_tied
from glitchprober.engine.model.weight_files import WeightFiles
from glitchprober.engine.records.vocabulary import Flags
from glitchprober.engine.repair.setup import RepairSetup
from glitchprober.engine.steps import Steps


class RowPair(NamedTuple):
    input: Tensor
    output: Tensor


def read_reference(
    setup: RepairSetup, source: Source, tokens: list[int]
) -> Steps[dict[int, RowPair]]:
    """Leaves out the tokens that the reference lacks, or in which it is no better."""
    model = setup.model
    if source.is_local and (yield from resolve(source.name)) != source:
        raise InputError(f"{source.name} has changed since this fix began. Run `fix --from` again.")
    folder = yield from download(source, False, setup.job)
    with explained(source.name):
        reference = _from_gguf(folder) if source.is_gguf else _from_folder(model, source, folder)
    inputs, outputs = reference.inputs, reference.outputs
    their_ids = reference.matching_ids(model)
    if not reference.is_related(model, their_ids):
        raise InputError(
            f"The embeddings of {source.name} are unrelated to this model's, so its rows would "
            "mean nothing here. Give --from a model with the same base and tokenizer."
        )
    yield
    is_control = np.zeros(len(inputs), dtype=bool)
    is_control[[their_ids[t] for t in model.markers.control_ids if t in their_ids]] = True
    is_untrained = _untrained(inputs, was_tied(inputs, outputs), is_control)
    is_untrained |= _untrained(outputs, True, is_control)
    found = {}
    for token in tokens:
        if token not in their_ids or is_untrained[their_ids[token]]:
            continue
        theirs = torch.cat([inputs[their_ids[token]], outputs[their_ids[token]]]).float()
        own = torch.cat([model.embeddings[token].cpu(), model.output_embeddings[token].cpu()])
        if theirs.isfinite().all() and not torch.equal(theirs.to(own), own):
            found[token] = RowPair(*theirs.to(model.device).tensor_split([inputs.shape[1]]))
    if len(found) < len(tokens):
        setup.job.note(
            f"{source.name} has no better rows for {len(tokens) - len(found):,} of the "
            f"{len(tokens):,} tokens. Those are repaired without it."
        )
    return found


def _from_gguf(path: Path) -> Embeddings:
    from glitchprober.engine.model.gguf.file import GgufFile
    from glitchprober.engine.model.gguf.tokenizer import read_tokenizer
    from glitchprober.engine.model.gguf.weights import read_matrices

    file = GgufFile(path)
    return Embeddings(*read_matrices(file), read_tokenizer(file).get_vocab())


def _from_folder(model: LanguageModel, source: Source, folder: Path) -> Embeddings:
    files = WeightFiles(folder, model)
    if files.input_key:
        inputs = files.read(files.input_key)
        outputs = files.read(files.output_key) if files.output_key else inputs
    if not files.input_key or inputs.shape[1:] != model.embeddings.shape[1:]:
        raise InputError(
            f"--from needs a model of the same architecture and width, and {source.name} is not "
            "one. Give the model that this one was fine-tuned from, or another of its fine-tunes."
        )
    if not (_is_plain(inputs) and _is_plain(outputs)):
        raise InputError(f"The embeddings of {source.name} are quantized. Give the original model.")
    return Embeddings(inputs, outputs, load_tokenizer(source.name, folder, False).get_vocab())


def _is_plain(matrix: Tensor) -> bool:
    return matrix.is_floating_point() and matrix.element_size() > 1


def _untrained(matrix: Tensor, tied: bool, is_control: Flags) -> Flags:
    return looks_untrained(embedding_indicator(matrix, tied, ~is_control), tied, is_control)

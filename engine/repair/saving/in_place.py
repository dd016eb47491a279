"""Writes new rows into a model that the caller has in memory."""

import torch
from torch import nn
from transformers import PreTrainedModel

from glitchprober.engine.errors import InputError
from glitchprober.engine.jobs.progress import Reporter
from glitchprober.engine.model.adapter import plain_layer
from glitchprober.engine.model.borrowing import transformers_model
from glitchprober.engine.model.source import InMemory
from glitchprober.engine.repair.embedding.patch import NewRows
from glitchprober.engine.runs.fixes import Repair


def require_plain_layers(given: InMemory) -> None:
    module = transformers_model(given)
    for layer in (module.get_input_embeddings(), module.get_output_embeddings()):
        if plain_layer(layer) is not layer:
            raise InputError(
                "This adapter changes the embedding layers, so new rows have no one place to go. "
                "Fix the model before you add the adapter, or after merge_and_unload()."
            )
        if not layer.weight.is_floating_point():
            raise InputError("This model's embedding layers are quantized. Fix it before that.")


@torch.no_grad()
def write_rows(given: InMemory, repairs: list[Repair], reporter: Reporter) -> None:
    module = transformers_model(given)
    reader, writer = module.get_input_embeddings(), module.get_output_embeddings()
    kept = [repair for repair in repairs if not repair.reason]
    inputs = NewRows.of({repair.id: repair.row for repair in kept}, reader.weight.shape[1])
    outputs = NewRows.of({repair.id: repair.output_row for repair in kept}, writer.weight.shape[1])
    if reader.weight is writer.weight and not inputs.equals(outputs):
        _untie(module)
        reporter.note(
            "The output matrix is no longer tied to the input matrix. "
            "Make any optimizer after this, so that it trains both."
        )
    reader.weight.index_copy_(0, *inputs.to(reader.weight))
    writer.weight.index_copy_(0, *outputs.to(writer.weight))
    if kept and hasattr(module, "peft_config"):
        reporter.note(
            "The new rows are in the base model. To keep them with the adapter, "
            "save it with save_embedding_layers=True."
        )


def _untie(module: PreTrainedModel) -> None:
    writer = module.get_output_embeddings()
    writer.weight = nn.Parameter(writer.weight.clone(), writer.weight.requires_grad)
    for config in (module.config, module.config.get_text_config()):
        config.tie_word_embeddings = False
    # transformers keeps a list of what is tied, and ties it again when it resizes or saves.
    module.all_tied_weights_keys = module.get_expanded_tied_weights_keys(all_submodels=True)

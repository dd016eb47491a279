"""Whether a trained output matrix is about to be lost."""

import torch

from glitchprober.engine.model.language_model import LanguageModel
from glitchprober.engine.records.diagnosis import Finding


def tying_findings(model: LanguageModel) -> list[Finding]:
    """A program that goes by the config would use the input matrix in its place."""
    says_tied = getattr(model.module.config, "tie_word_embeddings", False)
    if not says_tied or model.is_tied or not model.output_embeddings.is_floating_point():
        return []
    # Merging an adapter's rows into the two layers rounds them differently.
    inputs, outputs = model.embeddings, model.output_embeddings.to(model.embeddings)
    tolerance = max(1e-5, torch.finfo(inputs.dtype).eps * float(inputs[:256].abs().max()))
    if inputs.shape == outputs.shape and torch.allclose(inputs, outputs, atol=tolerance):
        return []
    finding = Finding(
        kind="head-retied",
        severity="warning" if hasattr(model.module, "peft_config") else "error",
        message="The config ties the output matrix to the input matrix, but the two differ, so a "
        "merge, a conversion or a server may drop the trained output rows.",
        advice="Set tie_word_embeddings to false in the config that is saved with this model, or "
        "train the two as one (for LoRA: ensure_weight_tying=True).",
    )
    return [finding]

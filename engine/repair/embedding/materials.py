"""What the repair of any token needs, prepared once: ordinary text, and prompts for copying."""

from dataclasses import dataclass

from engine.model.kernels.onednn import keep_rounded_copies
from engine.repair.contexts import Stream
from engine.repair.embedding.contexts import Passages, write_passages
from engine.repair.embedding.output_layer import OutputLayer
from engine.repair.embedding.output_rows import OutputFit
from engine.repair.embedding.student import CopyPrompt
from engine.repair.workshop import Workshop
from engine.runs.fixes import FixPlan
from engine.steps import Steps
from profiles.lessons import load_lessons


@dataclass(frozen=True)
class Materials:
    made_for: tuple[object, ...]
    layer: OutputLayer
    keep: Stream
    passages: Passages
    output_fit: OutputFit
    prompts: list[CopyPrompt]  # to train on
    checks: list[CopyPrompt]  # for the gate


def materials_for(workshop: Workshop, plan: FixPlan) -> Steps[Materials]:
    """They stay with the loaded model, so that the console's next token starts at once."""
    model, broken, seed = workshop.model, workshop.results.broken, plan.settings.seed
    made_for = (workshop.run.path, broken.tobytes(), seed, plan.keep, plan.training)
    if (kept := workshop.resident.materials) and kept.made_for == made_for:
        return kept
    workshop.job.stage("write")
    keep_rounded_copies(model.module, model.free_memory() // 4)
    layer = OutputLayer(model, workshop.text_head, broken)
    keep = Stream.of(model, plan.keep)
    passages = yield from write_passages(layer, workshop.text_head, plan.training, keep, seed)
    lessons, asks_in_words = load_lessons(), workshop.manifest.probe.match != "starts"
    materials = Materials(
        made_for,
        layer,
        keep,
        passages,
        OutputFit(layer, passages.states(held_out=False), plan.training),
        [CopyPrompt(model, spec) for spec in lessons.to_train(asks_in_words)],
        [CopyPrompt(model, spec) for spec in lessons.to_check(asks_in_words)],
    )
    workshop.resident.materials = materials
    workshop.job.stage("write", 1, 1)
    return materials

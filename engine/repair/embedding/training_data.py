"""What the repair of any token needs, prepared once: ordinary text, and prompts for copying."""

from dataclasses import dataclass

from glitchprober.engine.model.kernels.onednn import keep_rounded_copies
from glitchprober.engine.repair.embedding.contexts import Passages, write_passages
from glitchprober.engine.repair.embedding.output_layer import OutputLayer
from glitchprober.engine.repair.embedding.output_rows import OutputFit
from glitchprober.engine.repair.embedding.student import CopyPrompt
from glitchprober.engine.repair.setup import RepairSetup
from glitchprober.engine.repair.streams import Stream
from glitchprober.engine.runs.fixes import FixPlan
from glitchprober.engine.steps import Steps
from glitchprober.profiles.repair_prompts import load_repair_prompts


@dataclass(frozen=True)
class TrainingData:
    made_for: tuple[object, ...]
    layer: OutputLayer
    keep: Stream
    passages: Passages
    output_fit: OutputFit
    prompts: list[CopyPrompt]  # to train on
    checks: list[CopyPrompt]  # for the gate


def training_data_for(setup: RepairSetup, plan: FixPlan) -> Steps[TrainingData]:
    """It stays with the loaded model, so that the console's next token starts at once."""
    model, broken, seed = setup.model, setup.results.broken, plan.settings.seed
    made_for = (setup.run.path, broken.tobytes(), seed, plan.keep, plan.training)
    kept: TrainingData | None = model.prepared.get("training data")
    if kept and kept.made_for == made_for:
        return kept
    setup.job.stage("write")
    keep_rounded_copies(model.module, model.free_memory() // 4)
    layer = OutputLayer(model, setup.text_head, broken)
    keep = Stream.of(model, plan.keep)
    passages = yield from write_passages(layer, setup.text_head, plan.training, keep, seed)
    prompt_file, asks_in_words = load_repair_prompts(), setup.manifest.probe.match != "starts"
    data = TrainingData(
        made_for,
        layer,
        keep,
        passages,
        OutputFit(layer, passages.states(held_out=False), plan.training),
        [CopyPrompt(model, spec) for spec in prompt_file.to_train(asks_in_words)],
        [CopyPrompt(model, spec) for spec in prompt_file.to_check(asks_in_words)],
    )
    model.prepared["training data"] = data
    setup.job.stage("write", 1, 1)
    return data

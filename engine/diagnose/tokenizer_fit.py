"""Whether a tokenizer works, and fits the model that it comes with."""

from glitchprober.engine.escapes import quoted
from glitchprober.engine.model.language_model import LanguageModel, Tokenized
from glitchprober.engine.model.markers import id_list
from glitchprober.engine.model.tokens import decode, encode, label
from glitchprober.engine.records.diagnosis import Finding
from glitchprober.profiles.diagnosis import load_texts


def round_trip_findings(model: Tokenized) -> list[Finding]:
    text = load_texts().round_trip
    [back] = decode(model.tokenizer, encode(model.tokenizer, [text]))
    if back.strip() == text:
        return []
    finding = Finding(
        kind="tokenizer-mismatch",
        message=f"The tokenizer turns {quoted(text)} into {quoted(back)}.",
        advice="Copy the tokenizer files of the model that this one was made from, and check that "
        "tokenizer_class in tokenizer_config.json suits tokenizer.json.",
    )
    return [finding]


def marker_findings(model: LanguageModel, explained: list[int]) -> list[Finding]:
    """Where the configs give a marker another id than the tokenizer does, unless another finding
    has `explained` that marker."""
    tokenizer, findings = model.tokenizer, []
    in_use = {"eos_token_id": tokenizer.eos_token_id}
    if tokenizer.bos_token_id in model.markers.start_ids:
        in_use["bos_token_id"] = tokenizer.bos_token_id
    for key, token in in_use.items():
        configs = (model.module.generation_config, model.config)
        listed = [listed for config in configs for listed in id_list(getattr(config, key, None))]
        if token is None or not listed or token in (*listed, *explained):
            continue
        finding = Finding(
            kind="tokenizer-mismatch",
            ids=[token, listed[0]],
            message=f"The tokenizer's {key.removesuffix('_id')} is {label(tokenizer, token)}, "
            f"but the model's config has {label(tokenizer, listed[0])}.",
            advice=f"If the tokenizer is right, set {key} to {token} in config.json and "
            f"generation_config.json. If not, restore the one that gives it id {listed[0]}.",
        )
        findings.append(finding)
    return findings

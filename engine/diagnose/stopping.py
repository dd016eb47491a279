"""The stop check: does a chat model end its answers, and does generation stop when it does?"""

from collections import Counter

from glitchprober.engine.diagnose.backend import Backend
from glitchprober.engine.errors import InputError
from glitchprober.engine.model.markers import id_list
from glitchprober.engine.model.tokens import decode, label
from glitchprober.engine.probes.prompts import chat_prompt, encode_head
from glitchprober.engine.records.diagnosis import Finding, StopReply
from glitchprober.engine.steps import Steps
from glitchprober.profiles.diagnosis import load_texts

REPLY_TOKENS = 64
ENDED_SHARE = 0.5  # of the answers; a small model rambles on some


def ask_questions(backend: Backend, suppressed_ids: list[int]) -> Steps[list[StopReply]]:
    """Greedy answers. Empty if no template can run."""
    model = backend.model
    if not model.tokenizer.chat_template:
        return []
    try:
        texts = [chat_prompt(model.tokenizer, text) for text in load_texts().questions]
    except InputError:
        return []
    prompts = [encode_head(model, text) for text in texts]
    if len({prompt[0] for prompt in prompts}) > 1:  # a head cannot be empty
        prompts = [encode_head(model, "\n") + prompt for prompt in prompts]
    longest = max(map(len, prompts)) + REPLY_TOKENS
    if max(map(max, prompts)) >= model.rows or longest > model.context_length:
        return []
    replies = yield from backend.answer(prompts, suppressed_ids)
    end_ids, answers = {*model.markers.end_ids, *backend.stop_ids}, []
    for ids in replies:
        end_id = ids.pop() if ids and ids[-1] in end_ids else None
        answers.append(StopReply(text=decode(model.tokenizer, [ids])[0], end_id=end_id))
    return answers


def stop_findings(backend: Backend, answers: list[StopReply]) -> list[Finding]:
    findings = []
    ends = Counter(answer.end_id for answer in answers if answer.end_id is not None)
    turn_ends = list(ends)
    if ends.total() < ENDED_SHARE * len(answers):
        findings.append(_never_stops(backend, ends.total(), len(answers)))
        turn_ends = id_list(backend.model.markers.end_of_turn)
    if missing := [token for token in turn_ends if token not in backend.stop_ids]:
        findings.append(_stop_id_mismatch(backend, missing))
    return findings


def _never_stops(backend: Backend, ended: int, asked: int) -> Finding:
    model = backend.model
    ids = id_list(model.markers.end_of_turn) or model.markers.stop_ids
    name = label(model.tokenizer, ids[0]) if ids else "a stop token"
    advice = (
        f"Fine-tune it on answers whose labels end with {name}. A pad token with that id masks "
        "those labels, and LoRA cannot learn an untrained one unless it trains its rows."
    )
    if backend.loaded and backend.loaded.is_tied:
        advice += " If training had its own output matrix, save it with tie_word_embeddings false."
    return Finding(
        kind="never-stops",
        ids=ids,
        message=f"The model ended {ended} of {asked} short answers within {REPLY_TOKENS} tokens.",
        advice=advice,
    )


def _stop_id_mismatch(backend: Backend, missing: list[int]) -> Finding:
    model, stop_ids = backend.model, backend.stop_ids
    advice = (
        f"Set eos_token_id to {missing[0] if len(missing) == 1 else missing} in "
        "generation_config.json and config.json, or add it to the ids that are there."
    )
    if not backend.loaded or backend.loaded.gguf:
        advice += " In a GGUF file, that is tokenizer.ggml.eos_token_id."
    stops = " and ".join(label(model.tokenizer, token) for token in stop_ids) or "no token"
    return Finding(
        kind="stop-id-mismatch",
        ids=missing,
        message=f"A turn ends with {label(model.tokenizer, missing[0])}, "
        f"but generation stops on {stops}.",
        advice=advice,
    )

"""The stop check: does a chat model end its answers, and does generation stop when it does?"""

from collections import Counter

import torch

from glitchprober.engine.errors import InputError
from glitchprober.engine.model.forward import require_finite
from glitchprober.engine.model.loading import LanguageModel
from glitchprober.engine.model.markers import id_list
from glitchprober.engine.model.rows import Rows
from glitchprober.engine.model.tokens import decode, label
from glitchprober.engine.probes.prompts import chat_prompt, encode_head
from glitchprober.engine.records.diagnosis import Finding, StopReply
from glitchprober.engine.steps import Steps
from glitchprober.profiles.diagnosis import load_texts

REPLY_TOKENS = 64
ENDED_SHARE = 0.5  # of the answers; a small model rambles on some


def ask_questions(model: LanguageModel, suppressed_ids: list[int]) -> Steps[list[StopReply]]:
    """Greedy answers, cut short once enough have ended. Empty if no template can run."""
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
    shortest = min(map(len, prompts))
    differing = (n for n in range(shortest) if len({prompt[n] for prompt in prompts}) > 1)
    shared = next(differing, shortest - 1)
    head_ids = prompts[0][:shared]
    model.forward.check(head_ids, longest)
    rows = model.forward.head(head_ids).start(len(prompts))
    end_ids = {token for token, roles in model.markers.roles.items() if "stop" in roles}

    # All rows move in step: one whose prompt is longer is fed the rest of it.
    sequences = [list(prompt) for prompt in prompts]
    ends: dict[int, int] = {}
    step = [prompt[len(head_ids) : shortest] for prompt in prompts]
    for place in range(shortest, longest):
        for row, token in enumerate(_greedy(model, rows, step, suppressed_ids)):
            if place == len(sequences[row]) and row not in ends:
                if token in end_ids:
                    ends[row] = token
                else:
                    sequences[row].append(token)
        if len(ends) >= ENDED_SHARE * len(prompts):
            break
        step = [sequence[min(place, len(sequence) - 1) :][:1] for sequence in sequences]
        yield
    replies = [ids[len(prompt) :] for ids, prompt in zip(sequences, prompts, strict=True)]
    texts = decode(model.tokenizer, replies)
    return [StopReply(text=text, end_id=ends.get(row)) for row, text in enumerate(texts)]


@torch.inference_mode()
def _greedy(
    model: LanguageModel, rows: Rows, ids: list[list[int]], suppressed_ids: list[int]
) -> list[int]:
    logits = rows.advance(torch.tensor(ids, device=model.device))
    logits[:, suppressed_ids] = -torch.inf
    best, tokens = logits.max(-1)
    require_finite(best)
    return tokens.tolist()


def stop_findings(model: LanguageModel, answers: list[StopReply]) -> list[Finding]:
    markers, findings = model.markers, []
    ends = Counter(answer.end_id for answer in answers if answer.end_id is not None)
    turn_ends = list(ends)
    if ends.total() < ENDED_SHARE * len(answers):
        findings.append(_never_stops(model, ends.total(), len(answers)))
        turn_ends = id_list(markers.end_of_turn)
    if missing := [token for token in turn_ends if token not in markers.stop_ids]:
        findings.append(_stop_id_mismatch(model, missing))
    return findings


def _never_stops(model: LanguageModel, ended: int, asked: int) -> Finding:
    ids = id_list(model.markers.end_of_turn) or model.markers.stop_ids
    name = label(model.tokenizer, ids[0]) if ids else "a stop token"
    advice = (
        f"Fine-tune it on answers whose labels end with {name}. A pad token with that id masks "
        "those labels, and LoRA cannot learn an untrained one unless it trains its rows."
    )
    if model.is_tied:
        advice += " If training had its own output matrix, save it with tie_word_embeddings false."
    return Finding(
        kind="never-stops",
        ids=ids,
        message=f"The model ended {ended} of {asked} short answers within {REPLY_TOKENS} tokens.",
        advice=advice,
    )


def _stop_id_mismatch(model: LanguageModel, missing: list[int]) -> Finding:
    stop_ids = model.markers.stop_ids
    stops = " and ".join(label(model.tokenizer, token) for token in stop_ids) or "no token"
    return Finding(
        kind="stop-id-mismatch",
        ids=missing,
        message=f"A turn ends with {label(model.tokenizer, missing[0])}, "
        f"but generation stops on {stops}.",
        advice=f"Set eos_token_id to {missing[0] if len(missing) == 1 else missing} in "
        "generation_config.json and config.json, or add it to the ids that are there.",
    )

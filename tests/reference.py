"""The verdict by plain transformers generation. It shares no code with the engine."""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig


class Reference:
    def __init__(self, name, attention="eager"):
        self.tokenizer = AutoTokenizer.from_pretrained(name)
        self.model = AutoModelForCausalLM.from_pretrained(
            name, dtype=torch.float32, attn_implementation=attention
        )
        self.model.generation_config = GenerationConfig()

    def decode(self, ids):
        return self.tokenizer.decode(ids, clean_up_tokenization_spaces=False)

    def replies(self, probe, ids, batch_size=32):
        """`probe` is as `scan --json` prints it."""
        replies = []
        for start in range(0, len(ids), batch_size):
            batch = ids[start : start + batch_size]
            prompts = torch.tensor([[*probe["head_ids"], i, *probe["tail_ids"]] for i in batch])
            prompts = prompts.to(self.model.device)
            output = self.model.generate(
                prompts,
                attention_mask=torch.ones_like(prompts),
                do_sample=False,
                max_new_tokens=probe["max_new_tokens"],
                eos_token_id=probe["eos_ids"],
                pad_token_id=probe["eos_ids"][0],
            )
            for row in output[:, prompts.shape[1] :].tolist():
                ends = [place for place, token in enumerate(row) if token in probe["eos_ids"]]
                replies.append(self.decode(row[: min(ends, default=len(row))]))
        return replies

    def failed(self, probe, ids, batch_size=32):
        pairs = zip(ids, self.replies(probe, ids, batch_size), strict=True)
        return [not repeats(probe["match"], self.decode([i]), reply) for i, reply in pairs]


def repeats(match, text, reply):
    text, reply = text.strip(), reply.strip()
    if match == "verbatim":
        return text in reply
    if match == "contains":
        return text.casefold() in reply.casefold()
    return reply.casefold().startswith(text.casefold())

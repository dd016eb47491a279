"""Token Distillation (Dobler et al., ICLR 2026), from its paper's description, as a peer.

A row starts as the mean of its pieces'. AdamW lowers the squared error between the last hidden
states from the token onward and those from its last piece onward, in one epoch over its contexts.
"""

import numpy as np
import torch

CONTEXTS, CONTEXT_TOKENS = 25, 50
BEFORE = CONTEXT_TOKENS // 2
RATES = (1e-4, 1e-3, 3e-3, 1e-2, 3e-2)  # the first is the paper's


def distil(model, stream, spellings):
    """Yields each rate with its rows by token. `stream` holds the tokens themselves."""
    contexts = {token: _retrieve(model, stream, token, ids) for token, ids in spellings.items()}
    befores, afters, targets = (
        torch.stack(part, 1) for part in zip(*contexts.values(), strict=True)
    )
    embed = model.get_input_embeddings()
    for rate in RATES:
        rows = torch.stack([embed.weight[ids].mean(0) for ids in spellings.values()])
        optimizer = torch.optim.AdamW([rows.requires_grad_()], lr=rate, weight_decay=0)
        for before, after, target in zip(befores, afters, targets, strict=True):
            with torch.no_grad():
                cache = model.base_model(before).past_key_values
            embedded = torch.cat([rows[:, None], embed(after)], 1)
            hidden = model.base_model(
                inputs_embeds=embedded, past_key_values=cache
            ).last_hidden_state
            torch.nn.functional.mse_loss(hidden, target).backward()
            optimizer.step()
            optimizer.zero_grad()
        yield rate, dict(zip(spellings, rows.detach(), strict=True))


@torch.no_grad()
def _retrieve(model, stream, token, spelling):
    """The ids before and after each use, and the teacher's states. Few uses are taken in turn."""
    inner = np.arange(BEFORE, len(stream) - CONTEXT_TOKENS)
    places = inner[stream[inner] == token]
    places = np.resize(places if len(places) else inner[::1000], CONTEXTS)[:, None]
    before = torch.tensor(stream[places + np.arange(-BEFORE, 0)])
    after = torch.tensor(stream[places + np.arange(1, CONTEXT_TOKENS - BEFORE)])
    spelled = torch.cat([before, torch.tensor(spelling).expand(CONTEXTS, -1), after], 1)
    return before, after, model.base_model(spelled).last_hidden_state[:, -1 - after.shape[1] :]

"""What a token's rows cost on real text, with plain transformers and the healthy model.

Reading is the loss of the four tokens after each real use. Writing is the loss of the token itself
at each use, plus the probability that it takes elsewhere, for as much text as goes with one use.
"""

import copy

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from torch.nn.functional import cross_entropy, softplus

USES, BEFORE, AFTER = 12, 32, 4
WINDOWS, WINDOW_TOKENS = 48, 64  # of text without the tokens


class LostLoss:
    @torch.no_grad()
    def __init__(self, model, tokenizer, stream, healthy_ids):
        """`healthy_ids` gives for each token what the healthy model reads in its place."""
        self.model, self.healthy_ids = model, healthy_ids
        self.embed, self.head = model.get_input_embeddings(), model.get_output_embeddings()
        self.caches, self.at_use, self.following, self.text_per_use = {}, {}, {}, {}
        for token, ids in healthy_ids.items():
            found = np.flatnonzero((sliding_window_view(stream, len(ids)) == ids).all(1))
            found = found[(found >= BEFORE) & (found < len(stream) - len(ids) - AFTER)]
            if len(ids) > 1:  # the whole word, and not the start of a longer one
                found = [
                    n for n in found if not tokenizer.decode(stream[n + len(ids)])[0].isalpha()
                ]
            if not len(found):
                continue
            self.text_per_use[token] = len(stream) / len(found)
            places = np.random.default_rng(token).permutation(found)[:USES, None]
            read = model.base_model(torch.tensor(stream[places + np.arange(-BEFORE, 0)]))
            self.caches[token] = read.past_key_values
            self.at_use[token] = self._states(read.last_hidden_state[:, -1])
            self.following[token] = torch.tensor(stream[places + len(ids) + np.arange(AFTER)])
        starts = np.random.default_rng(0).integers(len(stream) - WINDOW_TOKENS, size=(WINDOWS, 1))
        windows = torch.tensor(stream[starts + np.arange(WINDOW_TOKENS + 1)])
        hidden = model.base_model(windows[:, :-1]).last_hidden_state[:, 4:]
        firsts = torch.tensor([ids[0] for ids in healthy_ids.values()])
        self.elsewhere = self._states(hidden[~torch.isin(windows[:, 5:], firsts)])

    @torch.no_grad()
    def reading(self, token, rows):
        """With `rows` [pieces, width] in the token's place."""
        logits = self._after(token, rows)[:, -AFTER:]
        return float(cross_entropy(logits.flatten(0, 1), self.following[token].flatten()))

    def healthy_reading(self, token):
        return self.reading(token, self.embed.weight[self.healthy_ids[token]])

    def writing(self, token, row):
        """With `row` [width] as the token's output row."""
        hidden, totals = self.at_use[token]
        missed = softplus(totals - hidden @ row).mean()
        hidden, totals = self.elsewhere
        return float(missed + softplus(hidden @ row - totals).mean() * self.text_per_use[token])

    def _after(self, token, rows):
        following = self.following[token]
        embedded = torch.cat(
            [rows.expand(len(following), -1, -1), self.embed(following[:, :-1])], 1
        )
        cache = copy.deepcopy(self.caches[token])
        return self.model(inputs_embeds=embedded, past_key_values=cache).logits

    def _states(self, hidden):
        """With the log of what the other tokens' probabilities add up to."""
        own = torch.tensor(
            [t for t, ids in self.healthy_ids.items() if ids == [t]], dtype=torch.long
        )
        parts = (self.head(part).index_fill(1, own, -torch.inf) for part in hidden.split(256))
        return hidden, torch.cat([logits.logsumexp(1) for logits in parts])

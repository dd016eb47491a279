"""Finds out what a server is, and that it runs the model that the user named."""

import hashlib
import os
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from glitchprober.engine.backends.server.apis import Api, LlamaCpp, OpenAi
from glitchprober.engine.backends.server.backend import ServerBackend
from glitchprober.engine.backends.server.client import KEY_VARIABLE, Client, Refused
from glitchprober.engine.backends.server.served_model import ServedModel, read_served_model
from glitchprober.engine.backends.server.server import Server
from glitchprober.engine.errors import InputError
from glitchprober.engine.escapes import quoted
from glitchprober.engine.jobs.progress import Reporter
from glitchprober.engine.model.source import Source
from glitchprober.engine.model.tokens import decode, read_texts
from glitchprober.engine.probes.control import control_words
from glitchprober.engine.records.vocabulary import Vocabulary
from glitchprober.engine.runs.catalog import runs_folder
from glitchprober.engine.settings import SERVED, Settings
from glitchprober.engine.steps import Steps

CARD_FIELDS = ("id", "root", "owned_by", "meta")  # those that outlast a restart
COMPARED_WORDS, FIRST_WORDS = 96, 8
SHOWN = 40  # characters

Card = dict[str, Any]


def connect(
    name: str, settings: Settings, reporter: Reporter, is_typed: bool = True
) -> Steps[ServerBackend]:
    """`is_typed` says that the URL comes from the user, and not from a stored run."""
    url = str(settings.server)
    client = Client(url, _key_for(url, is_typed), reporter)
    card = yield from client.call(lambda: _find_card(client, name, settings.server_model))

    def require_same_model() -> None:
        if _find_card(client, name, settings.server_model)["identity"] != card["identity"]:
            raise InputError(f"The server at {url} came back with another model. Work is kept.")

    client.after_outage = require_same_model
    model = yield from read_served_model(name, settings.trust_remote_code, reporter)
    api: Api
    if card.get("owned_by") == "llamacpp":
        properties = yield from client.call(lambda: _llama_properties(client))
        rows = (card.get("meta") or {}).get("n_vocab") or model.rows
        model = replace(model, rows=rows, context_length=properties["context"])
        vocabulary = read_texts(model)
        api = LlamaCpp(client, card["id"], properties["slots"], control_words(vocabulary)[0])
    else:
        model = replace(model, context_length=card.get("max_model_len") or model.context_length)
        vocabulary = read_texts(model)
        likeliest_last = sorted(range(model.rows), key=lambda t: not vocabulary.unreachable[t])
        api = OpenAi(client, card["id"], {vocabulary.texts[t]: t for t in likeliest_last})
    yield from _require_same_tokenizer(client, api, model, vocabulary, card["id"])
    reporter.update(device=f"{card['id']} at {url}")
    source = Source(model.name, SERVED + model.revision(card["identity"]))
    return ServerBackend(Server(client, api, settings.batch_size), source, model, vocabulary)


def _key_for(url: str, is_typed: bool) -> str:
    """A run may come from someone else, so its URL gets the key only if it was once typed here."""
    key = os.environ.get(KEY_VARIABLE, "").strip()
    mark = runs_folder().parent / "servers" / hashlib.sha256(url.encode()).hexdigest()
    if key and is_typed:
        mark.parent.mkdir(parents=True, exist_ok=True)
        mark.touch()
    return key if mark.exists() else ""


def _find_card(client: Client, name: str, chosen: str | None) -> Card:
    cards: list[Card] = client.request("/v1/models")["data"]
    names = [chosen] if chosen else [name, Path(name).name]
    named = [card for card in cards if card["id"] in names]
    if len(cards) == 1 and not chosen:
        named = cards
    if len(named) != 1:
        listed = ", ".join(str(card["id"]) for card in cards) or "none"
        raise InputError(f"Choose one of the server's models with --server-model. It has: {listed}")
    return named[0] | {"identity": [named[0].get(field) for field in CARD_FIELDS]}


def _llama_properties(client: Client) -> dict[str, int]:
    found = client.request("/props")
    return {"slots": found["total_slots"], "context": found["default_generation_settings"]["n_ctx"]}


def _require_same_tokenizer(
    client: Client, api: Api, model: ServedModel, vocabulary: Vocabulary, served: str
) -> Steps[None]:
    """Words from all over the vocabulary, the earliest first: any model has those ids."""
    texts, reasons = vocabulary.texts, vocabulary.reasons
    words = [t for t, text in enumerate(texts) if text.strip().isalpha() and t not in reasons]
    spread = [*words[:: len(words) // COMPARED_WORDS + 1], *words[-1:]]
    other = f"The server runs {served}, whose tokenizer is not that of {model.name}"
    for ids in (words[:FIRST_WORDS], spread):
        try:
            theirs = yield from client.call(partial(api.text_of, ids))
        except Refused as error:
            cause = other if ids is spread else "The server takes no prompts of token ids"
            raise InputError(f"{cause}. {error}") from error
        [ours] = decode(model.tokenizer, [ids])
        theirs, ours = "".join(theirs.split()), "".join(ours.split())
        if not theirs.startswith(ours):
            start = next(n for n in range(len(ours)) if ours[n] != theirs[n : n + 1])
            here, there = (quoted(text[start : start + SHOWN]) for text in (ours, theirs))
            raise InputError(f"{other}: the same ids are {there} there, and {here} here.")

"""The two APIs that take prompts of ids. Each method makes one request."""

import math
from abc import ABC, abstractmethod
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from glitchprober.engine.backends.server.client import Client, NotText, Refused
from glitchprober.engine.errors import JobError

Ids = list[int]
Top = dict[int, float]  # the likeliest tokens' log-probabilities
FORCED, BANNED = 1000, -100  # logit biases
LEAST_LOGPROB = -100.0


@dataclass(frozen=True)
class Completion:
    ids: Ids
    tops: list[Top]  # for each of those
    has_stopped: bool  # on its last id, before the length ran out


class Api(ABC):
    def __init__(self, client: Client, name: str) -> None:
        """`name` is the model's, on that server."""
        self._client, self._name = client, name

    @abstractmethod
    def spread(self, prompts: int) -> tuple[int, int]:
        """For so many that begin alike: how many go in a request, and how many are sent at once."""

    @abstractmethod
    def complete(self, prompts: list[Ids], length: int, top: int, banned: Ids) -> list[Completion]:
        """Greedily. The log-probabilities may be from before the ban."""

    @abstractmethod
    def logprob(self, prompt: Ids, token: int, top: int) -> tuple[float, Top]:
        """Of that token after the prompt, and of the likeliest there."""

    @abstractmethod
    def text_of(self, ids: Ids) -> str:
        """Perhaps with one more token."""


class LlamaCpp(Api):
    def __init__(self, client: Client, name: str, slots: int, word: int) -> None:
        """`word` is any token that is whole text."""
        super().__init__(client, name)
        self._slots, self._word = slots, word

    def spread(self, prompts: int) -> tuple[int, int]:
        """Each slot reads the prompts' beginning for itself, so a few prompts take few slots."""
        if prompts < 2 * self._slots:
            return 1, math.isqrt(prompts // 4) + 1
        return self._slots, 4 * self._slots

    def complete(self, prompts: list[Ids], length: int, top: int, banned: Ids) -> list[Completion]:
        try:
            answers = self._post(prompts, length, top, [[token, False] for token in banned])
        except NotText:
            if prompts[1:]:
                return [self.complete([prompt], length, top, banned)[0] for prompt in prompts]
            return [self._token_by_token(prompts[0], length, top, banned)]
        completions = []
        for answer in answers:
            # A token that ends inside a character has no entry.
            steps = list(answer.get("completion_probabilities", []))
            tops = [
                _llama_top(steps.pop(0)) if steps and steps[0]["id"] == token else {}
                for token in answer["tokens"]
            ]
            completions.append(Completion(answer["tokens"], tops, answer["stop_type"] == "eos"))
        return completions

    def _token_by_token(self, prompt: Ids, length: int, top: int, banned: Ids) -> Completion:
        """A stray byte is read off the probabilities, while the server is made to write a word."""
        if length == 1:
            _, likeliest = self.logprob(prompt, self._word, top)
            allowed = [token for token in likeliest if token not in banned]
            return Completion([max(allowed, key=likeliest.__getitem__)], [likeliest], False)
        [first] = self.complete([prompt], 1, top, banned)
        if first.has_stopped:
            return first
        [rest] = self.complete([prompt + first.ids], length - 1, top, banned)
        return Completion(first.ids + rest.ids, first.tops + rest.tops, rest.has_stopped)

    def logprob(self, prompt: Ids, token: int, top: int) -> tuple[float, Top]:
        """The bias makes it write the token, and it reports probabilities without the bias."""
        with suppress(NotText):
            [answer] = self._post([prompt], 1, top, [[token, FORCED]])
            for step in answer.get("completion_probabilities", []):
                if step["id"] == token:
                    return _number(step["logprob"]), _llama_top(step)
        return LEAST_LOGPROB, {}  # part of a character, or a token that the file suppresses

    def text_of(self, ids: Ids) -> str:
        body = {"model": self._name, "tokens": ids}
        return str(self._client.request("/detokenize", body)["content"])

    def _post(self, prompts: list[Ids], length: int, top: int, biases: object) -> list[Any]:
        body = {
            "model": self._name,
            "prompt": prompts,
            "n_predict": length,
            "n_probs": top,
            "logit_bias": biases,
            "samplers": ["top_k"],  # which leaves out any penalty that the server was started with
            "top_k": 1,
            "return_tokens": True,
            "cache_prompt": True,
            "response_fields": ["index", "tokens", "stop_type", "completion_probabilities"],
        }
        answers = self._client.request("/completion", body)
        return _in_order(answers if isinstance(answers, list) else [answers], len(prompts))


class OpenAi(Api):
    """With the fields that vLLM and SGLang add. Each ignores those of the other."""

    def __init__(self, client: Client, name: str, ids_by_text: dict[str, int]) -> None:
        super().__init__(client, name)
        self._ids_by_text = ids_by_text

    def spread(self, prompts: int) -> tuple[int, int]:
        return 32, 1024

    def complete(self, prompts: list[Ids], length: int, top: int, banned: Ids) -> list[Completion]:
        biases = {"logit_bias": dict.fromkeys(map(str, banned), BANNED)} if banned else {}
        completions = []
        for choice in self._post(prompts, max_tokens=length, logprobs=top, **biases):
            if choice["finish_reason"] not in ("stop", "length"):
                raise JobError(f"The server cut a reply short ({choice['finish_reason']}). Resume.")
            steps = choice["logprobs"]
            ids = choice.get("token_ids") or list(map(self._id, steps["tokens"]))
            tops = [self._top(step) for step in steps["top_logprobs"]]
            completions.append(Completion(ids, tops, choice["finish_reason"] == "stop"))
        return completions

    def logprob(self, prompt: Ids, token: int, top: int) -> tuple[float, Top]:
        """From the echoed prompt, since SGLang's probabilities would include a bias."""
        [choice] = self._post([[*prompt, token]], max_tokens=1, logprobs=top, echo=True)
        steps, place = choice["logprobs"], len(prompt)
        return _number(steps["token_logprobs"][place]), self._top(steps["top_logprobs"][place])

    def text_of(self, ids: Ids) -> str:
        [choice] = self._post([ids], max_tokens=1, echo=True)
        return str(choice["text"])

    def _post(self, prompts: list[Ids], **fields: object) -> list[Any]:
        body = {
            "model": self._name,
            "prompt": prompts,
            "temperature": 0,
            "repetition_penalty": 1,  # vLLM's default comes from the model's generation config
            "return_token_ids": True,
            "return_tokens_as_token_ids": True,
        }
        answer = self._client.request("/v1/completions", body | fields)
        return _in_order(answer["choices"], len(prompts))

    def _top(self, logprobs: dict[str, float]) -> Top:
        return {self._id(token): _number(logprob) for token, logprob in logprobs.items()}

    def _id(self, token: str) -> int:
        """SGLang names a token by its text. One that has none here stands for any such."""
        number = token.removeprefix("token_id:")
        if number != token:
            return int(number)
        return self._ids_by_text.get(token, self._ids_by_text.get("\ufffd", 0))


def _in_order(answers: list[Any], count: int) -> list[Any]:
    if len(answers) != count:
        raise Refused(f"The server gave {len(answers)} replies to {count} prompts of token ids.")
    return sorted(answers, key=lambda answer: answer["index"])


def _llama_top(step: dict[str, Any]) -> Top:
    return {rival["id"]: _number(rival["logprob"]) for rival in step["top_logprobs"]}


def _number(logprob: float | None) -> float:
    """JSON writes NaN as null."""
    if logprob is None or math.isnan(logprob):
        raise JobError("The served model produces NaN. Scan its weights to find out where.")
    return max(logprob, LEAST_LOGPROB)

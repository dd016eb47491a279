"""Sends a server many requests at once, and waits out its bad moments.

It follows no redirect and uses no proxy, so that the API key reaches the given URL alone.
"""

import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from functools import partial
from typing import Any, TypeVar

import orjson
import urllib3

from glitchprober.engine.errors import InputError, JobError, first_line
from glitchprober.engine.jobs.progress import Reporter
from glitchprober.engine.steps import POLL_SECONDS, Steps, in_background

KEY_VARIABLE = "GLITCHPROBER_API_KEY"
MOST_AT_ONCE = 64
PATIENCE_SECONDS = 120  # without any answer
FIRST_PAUSE, LONGEST_PAUSE = 0.25, 8.0
TIMEOUT = urllib3.Timeout(connect=10, read=900)
NOT_TEXT = ("Failed to parse input", "output that does not match")
QUOTED = 300  # characters of a server's complaint

T = TypeVar("T")


class Refused(InputError):
    """The server understood a request, and will not do it."""


class NotText(Exception):
    """llama.cpp answers 500 when a reply is not valid UTF-8, and would do so again."""


class _Unavailable(Exception):
    def __init__(self, cause: str, is_down: bool, pause: float = 0) -> None:
        super().__init__(cause)
        self.is_down, self.pause = is_down, pause


class Client:
    def __init__(self, url: str, key: str, reporter: Reporter) -> None:
        if not (key.isascii() and key.isprintable()):
            raise InputError(f"{KEY_VARIABLE} holds characters that no API key has.")
        self.url, self._key, self._reporter = url, key, reporter
        headers = {"Content-Type": "application/json"}
        if key:
            headers["Authorization"] = f"Bearer {key}"
        self._pool = urllib3.PoolManager(
            headers=headers, maxsize=MOST_AT_ONCE, retries=False, timeout=TIMEOUT
        )
        self.after_outage: Callable[[], None] = lambda: None  # raises if the model is another
        self._has_answered = self._was_down = False

    def request(self, path: str, body: object = None) -> Any:
        """For a call that is given to `gather`."""
        method, data = ("GET", None) if body is None else ("POST", orjson.dumps(body))
        try:
            response = self._pool.request(method, self.url + path, body=data, redirect=False)
        except urllib3.exceptions.HTTPError as error:
            cause = self._hidden(first_line(error.__cause__ or error))
            if self._has_answered:
                raise _Unavailable(cause, is_down=True) from None
            raise InputError(f"No server answers at {self.url} ({cause}).") from None
        self._has_answered = True
        if response.status != 200:
            raise self._failure(path, response)
        try:
            return orjson.loads(response.data)
        except orjson.JSONDecodeError:
            raise Refused(f"{self.url}{path} does not answer in JSON.") from None

    def call(self, call: Callable[[], T]) -> Steps[T]:
        [result] = yield from self.gather([call], 1)
        return result

    def gather(
        self,
        calls: list[Callable[[], T]],
        at_once: int,
        on_done: Callable[[int], object] = lambda _: None,
    ) -> Steps[list[T]]:
        """Their results in order. After a 429 or a 5xx it pauses, and goes on with fewer."""
        results: dict[int, T] = {}
        waiting, window = deque(range(len(calls))), at_once
        running: dict[Future[T], int] = {}
        answered, not_before, pause = time.monotonic(), 0.0, FIRST_PAUSE
        while waiting or running:
            while waiting and len(running) < window and time.monotonic() >= not_before:
                number = waiting.popleft()
                running[in_background(partial(self._checked, calls[number]))] = number
            if not running:
                time.sleep(POLL_SECONDS)
            for future in wait(running, POLL_SECONDS, FIRST_COMPLETED).done:
                number, now = running.pop(future), time.monotonic()
                try:
                    results[number] = future.result()
                except _Unavailable as error:
                    self._note_failure(error, now - answered)
                    waiting.appendleft(number)
                    if now >= not_before:  # the others that were sent with it are no news
                        not_before = now + min(max(pause, error.pause), PATIENCE_SECONDS)
                        window, pause = max(1, window // 2), min(2 * pause, LONGEST_PAUSE)
                else:
                    window, pause, answered = min(window + 1, at_once), FIRST_PAUSE, now
                    on_done(number)
            yield
        return [results[number] for number in range(len(calls))]

    def _checked(self, call: Callable[[], T]) -> T:
        try:
            if self._was_down:
                self.after_outage()
                self._was_down = False
            return call()
        except (LookupError, TypeError, AttributeError, ValueError) as error:
            raise Refused(
                f"The server at {self.url} does not answer as llama.cpp, vLLM or SGLang would "
                f"({type(error).__name__}: {self._hidden(first_line(error))})."
            ) from None

    def _note_failure(self, error: _Unavailable, silent_seconds: float) -> None:
        self._was_down |= error.is_down
        if silent_seconds > PATIENCE_SECONDS:
            raise JobError(
                f"The server at {self.url} has failed for {PATIENCE_SECONDS} seconds ({error}). "
                "Finished work is kept: run the same command once it is back."
            ) from None
        if silent_seconds > 4 * FIRST_PAUSE:
            self._reporter.note("The server is busy or down. The scan waits, and tries again.")

    def _failure(self, path: str, response: urllib3.BaseHTTPResponse) -> Exception:
        status = response.status
        said = self._hidden(" ".join(response.data.decode(errors="replace").split()))[:QUOTED]
        if status == 500 and any(words in said for words in NOT_TEXT):
            return NotText(said)
        if status == 429 or status >= 500:
            asked = response.headers.get("Retry-After", "")
            pause = float(asked) if asked.isdecimal() else 0
            return _Unavailable(f"{status}: {said}", status in (502, 503), pause)
        if status in (401, 403):
            advice = (
                "refuses the key in" if self._key else "wants an API key. Give --server and set"
            )
            return InputError(f"The server at {self.url} {advice} {KEY_VARIABLE}.")
        if status < 400:
            return InputError(f"{self.url} redirects elsewhere. Give the server's own URL.")
        return Refused(f"{self.url}{path} answers {status}: {said}")

    def _hidden(self, text: str) -> str:
        return text.replace(self._key, "[key]") if self._key else text

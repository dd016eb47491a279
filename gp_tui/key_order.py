"""Keys that arrive together, as over a slow link, act in the order they were typed.

Textual hands on each key at once, but runs a binding only when its key has bubbled up to the app
(Textualize/textual#6605). So letters overtake a Backspace, or the key that opens their field.
"""

import asyncio
from contextlib import suppress
from typing import TypeVar

from textual import events, work
from textual.app import App

PATIENCE = 1.0  # seconds; a widget that is being removed may never answer

Result = TypeVar("Result")


class OrderlyApp(App[Result]):
    def __init__(self) -> None:
        super().__init__()
        self.typed_ahead: asyncio.Queue[events.Key | events.Paste] = asyncio.Queue()

    def on_mount(self) -> None:
        self._hand_on()

    async def on_event(self, event: events.Event) -> None:
        if isinstance(event, events.Key | events.Paste) and not event.is_forwarded:
            self.typed_ahead.put_nowait(event)
        else:
            await super().on_event(event)

    @work(group="keys")
    async def _hand_on(self) -> None:
        while True:
            event = await self.typed_ahead.get()
            upwards = (self.focused or self.screen).ancestors_with_self
            self.call_later(super().on_event, event)
            with suppress(TimeoutError):
                async with asyncio.timeout(PATIENCE):
                    # Behind the key through each queue, then behind the messages that it caused.
                    for node in [self, *upwards, *upwards]:
                        reached = asyncio.Event()
                        if node.call_later(reached.set):
                            await reached.wait()
            self.typed_ahead.task_done()

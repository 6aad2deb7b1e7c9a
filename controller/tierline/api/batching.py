"""Turns many coroutines' blocking reads into one."""

import asyncio
from collections.abc import Callable, Sequence
from typing import Generic, TypeVar

Question = TypeVar("Question")
Answer = TypeVar("Answer")

_GATHER_S = 0.01


class Batcher(Generic[Question, Answer]):
    """Uses one thread at a time, and none of those that serve requests."""

    def __init__(self, read: Callable[[Sequence[Question]], Sequence[Answer]]) -> None:
        self._read = read
        self._waiting: dict[asyncio.Future[Answer], Question] = {}
        self._reading: asyncio.Task[None] | None = None

    async def ask(self, question: Question) -> Answer:
        """Raises what the read does."""
        answer: asyncio.Future[Answer] = asyncio.get_running_loop().create_future()
        self._waiting[answer] = question
        if self._reading is None or self._reading.done():
            self._reading = asyncio.create_task(self._read_while_asked())
        try:
            return await answer
        finally:
            self._waiting.pop(answer, None)

    async def _read_while_asked(self) -> None:
        while self._waiting:
            batch, self._waiting = self._waiting, {}
            try:
                answers = await asyncio.to_thread(self._read, list(batch.values()))
            except Exception as error:
                for waiter in batch:
                    if not waiter.done():
                        waiter.set_exception(error)
            else:
                for waiter, answer in zip(batch, answers, strict=True):
                    if not waiter.done():
                        waiter.set_result(answer)
            await asyncio.sleep(_GATHER_S)

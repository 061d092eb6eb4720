"""Joins a worker's connection to one of a flow's process, as neither can call the other.

The flow keeps one connection to the scheduler open, on which it is notified when a worker connects.
It then opens a second one, and the scheduler copies bytes between that and the worker's.
"""

import asyncio
import uuid
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

from distributed.comm import Comm

RELAY = "prefect_hetero_relay"

# How to get the next bytes from one end, and how to hand it some. No bytes means that it is closed.
End = tuple[Callable[[], Awaitable[Any]], Callable[[Any], Awaitable[Any]]]


class Relay:
    """The scheduler's part."""

    def __init__(self) -> None:
        self._listeners: dict[str, tuple[Comm, asyncio.Future[Any]]] = {}
        self._calls: dict[str, tuple[asyncio.Future[Comm], asyncio.Event]] = {}

    async def handle(self, comm: Comm, action: str, name: str) -> None:
        actions = {"listen": self._listen, "dial": self._dial, "answer": self._answer}
        with suppress(OSError, KeyError):
            await actions[action](comm, name)
        with suppress(OSError):
            await comm.close()

    async def _listen(self, comm: Comm, run: str) -> None:
        _, left = self._listeners[run] = comm, asyncio.Future[Any]()
        try:
            await comm.write("listening")
            await comm.read()
        finally:
            del self._listeners[run]
            left.set_result(None)

    async def _dial(self, comm: Comm, run: str) -> None:
        call = uuid.uuid4().hex
        answer, over = self._calls[call] = asyncio.Future[Comm](), asyncio.Event()
        try:
            listener, left = self._listeners[run]
            await listener.write(call)
            # A flow that is stalled answers later.
            await asyncio.wait([answer, left], return_when=asyncio.FIRST_COMPLETED)
            if answer.done():
                other = answer.result()
                await splice((comm.read, comm.write), (other.read, other.write))
        finally:
            del self._calls[call]
            over.set()

    async def _answer(self, comm: Comm, call: str) -> None:
        answer, over = self._calls[call]
        answer.set_result(comm)
        await over.wait()


async def splice(one: End, other: End) -> None:
    """Copy both ways until either end closes."""

    async def copy(source: End, target: End) -> None:
        with suppress(OSError):
            while data := await source[0]():
                await target[1](data)

    copies = [asyncio.create_task(copy(one, other)), asyncio.create_task(copy(other, one))]
    try:
        await asyncio.wait(copies, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for each in copies:
            each.cancel()

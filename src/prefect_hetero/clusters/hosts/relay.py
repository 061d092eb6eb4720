"""Carries TCP connections from one host to another.

Workers report to the Prefect API themselves. When it listens only on the first host's loopback, as
a temporary server does, two relays make it appear at the same address on every other host.
"""

import asyncio
import ssl
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from distributed.utils import LoopRunner

Endpoint = tuple[str, int]

_CHUNK = 2**16


@contextmanager
def relay(
    listen: Endpoint,
    to: Endpoint,
    listen_tls: ssl.SSLContext | None = None,
    to_tls: ssl.SSLContext | None = None,
) -> Iterator[int]:
    """Pass each connection on, and give the port that takes them."""
    links: set[asyncio.Task[None]] = set()

    async def carry(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        try:
            with suppress(OSError):
                far_reader, far_writer = await asyncio.open_connection(*to, ssl=to_tls)
                await asyncio.gather(_copy(reader, far_writer), _copy(far_reader, writer))
        finally:
            writer.close()

    def accept(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        links.add(link := asyncio.create_task(carry(reader, writer)))
        link.add_done_callback(links.discard)

    async def close(server: asyncio.Server) -> None:
        server.close()
        for link in links:
            link.cancel()
        await asyncio.gather(*links, return_exceptions=True)

    runner = LoopRunner()
    runner.start()
    try:
        server = runner.run_sync(asyncio.start_server, accept, *listen, ssl=listen_tls)
        try:
            yield server.sockets[0].getsockname()[1]
        finally:
            runner.run_sync(close, server)
    finally:
        runner.stop()


async def _copy(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    try:
        while data := await reader.read(_CHUNK):
            writer.write(data)
            await writer.drain()
    finally:
        writer.close()

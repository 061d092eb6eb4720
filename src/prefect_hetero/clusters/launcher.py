"""A process that runs a local cluster's workers, and ends with them or when its input closes.

As a separate process, it keeps CUDA out of the flow's process, needs no `__main__` guard in the
user's script, and stops the workers even when the flow is killed. It and `preload` lie outside the
package `local`, because importing that package imports Prefect, which would delay the start.
"""

import asyncio
import atexit
import logging
import os
import pickle
import shutil
import sys
import tempfile
import threading
from typing import Any, BinaryIO

from prefect_hetero.clusters import PRELOAD, SCRATCH

_CLOSE_SECONDS = 3


async def _serve(
    address: str, nannies: list[dict[str, Any]], cuda_worker: dict[str, Any], status_pipe: BinaryIO
) -> None:
    from distributed import Nanny

    loop, stopping = asyncio.get_running_loop(), asyncio.Event()

    def watch_parent() -> None:
        os.read(sys.stdin.fileno(), 1)
        loop.call_soon_threadsafe(stopping.set)

    threading.Thread(target=watch_parent, daemon=True).start()
    workers: list[Any] = []

    async def start() -> None:
        quiet = {"silence_logs": logging.ERROR}
        try:
            workers.extend(Nanny(address, **quiet | options) for options in nannies)
            if cuda_worker:
                from dask_cuda import CUDAWorker

                workers.append(CUDAWorker(address, **quiet | cuda_worker))
            await asyncio.gather(*workers)
        except Exception as error:
            status_pipe.write(_explain(error).encode(errors="replace"))
        else:
            status_pipe.write(b"ready")
        status_pipe.close()
        await asyncio.gather(*(worker.finished() for worker in workers))
        stopping.set()

    starting = asyncio.create_task(start())
    await stopping.wait()
    starting.cancel()
    await asyncio.gather(
        *(w.close(timeout=_CLOSE_SECONDS) for w in workers), return_exceptions=True
    )


def _explain(error: BaseException) -> str:
    """Dask wraps a worker's own error in several of its own that say nothing."""
    while error.__cause__ and str(error).endswith("failed to start."):
        error = error.__cause__
    return f"{type(error).__name__}: {error}"


def _start_fork_server(scratch: str) -> None:
    """Start the fork server early, so that its imports run at the same time as ours."""
    # Imported after our `atexit` handler is registered, so that its own handler runs first.
    from multiprocessing import forkserver

    tempfile.tempdir = scratch
    forkserver.set_forkserver_preload(["prefect_hetero.clusters.preload"])
    forkserver.ensure_running()


def main() -> None:
    # The parent made this folder for us, and cannot remove it if it is killed.
    scratch = os.environ[SCRATCH]
    atexit.register(shutil.rmtree, scratch, ignore_errors=True)
    if PRELOAD in os.environ:
        _start_fork_server(scratch)
    import distributed  # noqa: F401  Importing it resets its loggers.

    # A failure to start goes to the parent, and would otherwise be printed several times over.
    logging.getLogger("distributed").setLevel(logging.CRITICAL)
    address, nannies, cuda_worker = pickle.load(sys.stdin.buffer)
    asyncio.run(_serve(address, nannies, cuda_worker, os.fdopen(int(sys.argv[1]), "wb")))


if __name__ == "__main__":
    main()

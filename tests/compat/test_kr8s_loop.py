"""`kr8s._async_utils.as_sync_func` still runs coroutines on one long-lived event loop."""

import asyncio

from prefect_hetero._compat.kr8s_loop import run_in_kr8s_loop


def test_every_call_runs_on_the_same_loop():
    async def running_loop():
        return asyncio.get_running_loop()

    loop = run_in_kr8s_loop(running_loop)
    assert loop.is_running()
    assert run_in_kr8s_loop(running_loop) is loop

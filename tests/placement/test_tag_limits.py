"""A tag's concurrency limit holds, and a tag without one costs no request for each task."""

import threading
from types import SimpleNamespace
from uuid import uuid4

import prefect
import pytest
from hypothesis import given
from hypothesis import strategies as st
from prefect import flow, task
from prefect.client.schemas.actions import (
    GlobalConcurrencyLimitCreate,
    GlobalConcurrencyLimitUpdate,
)

from prefect_hetero.execution.tag_limits import TagLimits, active_limits
from tests.support import wait_until
from tests.witness import here, here_async


def limit(name, active=True):
    return SimpleNamespace(name=name, active=active)


@given(st.sampled_from([0, 1, 199, 200, 201, 398, 399, 400, 650]), st.integers(2, 9))
def test_every_page_of_limits_is_read(count, step):
    limits = [limit(f"tag:{i:03}", active=i % step > 0) for i in range(count)]
    found = active_limits(lambda size, offset: limits[offset : offset + size])
    assert found == {each.name for each in limits if each.active}


@pytest.mark.parametrize("count", [200, 201, 450])
def test_a_deletion_between_pages_is_noticed(count):
    limits = [limit(f"tag:{i:03}") for i in range(count)]

    def read_then_delete(size, offset):
        page = limits[offset : offset + size]
        del limits[0]
        return page

    assert active_limits(read_then_delete) is None


class Listing:
    """A list of limits that answers when it is told to, and a clock."""

    def __init__(self):
        self.now, self.reads, self.answer = 0, 0, []
        self.is_open = threading.Event()
        self.is_open.set()
        self.limits = TagLimits(self.read, lambda: self.now)

    def read(self, size, offset):
        self.is_open.wait()
        self.reads += 1
        if isinstance(self.answer, Exception):
            raise self.answer
        return self.answer


def test_the_list_is_renewed_without_a_wait_but_is_never_used_once_it_is_old():
    listing = Listing()
    ask = listing.limits.may_limit
    assert not any(ask([f"tag:{i}"], wait=True) for i in range(100))
    assert listing.reads == 1

    listing.is_open.clear()
    listing.now, listing.answer = 3, [limit("tag:b")]
    assert ask(["tag:b"], wait=False) is False
    listing.now = 5
    assert ask(["tag:b"], wait=False) is None
    listing.is_open.set()
    assert ask(["tag:a", "tag:b"], wait=True)
    assert not ask(["tag:a"], wait=True)
    assert listing.reads == 2


def test_every_tag_may_be_limited_while_the_list_cannot_be_read():
    listing = Listing()
    listing.answer = PermissionError()
    assert listing.limits.may_limit(["tag:a"], wait=True)
    listing.now, listing.answer = 10, []
    wait_until(lambda: not listing.limits.may_limit(["tag:a"], wait=True), "the next lookup")


def is_refused(function, *tags):
    future = task(function, tags=tags).submit()
    future.wait()
    if not future.state.is_completed():
        with pytest.raises(Exception, match="concurrency slots"):
            future.result()
    return not future.state.is_completed()


def test_a_limit_holds_from_when_it_is_made_until_it_is_lifted(cluster):
    api = prefect.get_client(sync_client=True)
    old, new = f"old-{uuid4()}", f"new-{uuid4()}"
    api.create_concurrency_limit(old, 0)

    @flow(task_runner=cluster.runner())
    def run():
        for function in (here, here_async):
            assert is_refused(function, "cpu", old, "other")
            assert not is_refused(function, "cpu", new)
        api.create_global_concurrency_limit(
            GlobalConcurrencyLimitCreate(name=f"tag:{new}", limit=0)
        )
        api.delete_concurrency_limit_by_tag(old)
        assert not is_refused(here, old)
        wait_until(lambda: is_refused(here, new), "the new limit", pause=0.3)
        assert is_refused(here_async, new)
        api.update_global_concurrency_limit(f"tag:{new}", GlobalConcurrencyLimitUpdate(limit=1))
        assert not is_refused(here, new)

    run()


def test_a_task_holds_its_slot_while_it_runs(cluster):
    api, tag = prefect.get_client(sync_client=True), f"one-{uuid4()}"
    api.create_concurrency_limit(tag, 1)

    def slots():
        with prefect.get_client(sync_client=True) as client:
            return client.read_global_concurrency_limit_by_name(f"tag:{tag}").active_slots

    async def slots_async():
        return slots()

    @flow(task_runner=cluster.runner())
    def run():
        return [task(each, tags=["gpu", tag]).submit().result() for each in (slots, slots_async)]

    assert run() == [1, 1]
    assert slots() == 0

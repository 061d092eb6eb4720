import inspect

import pytest
from prefect import Task


@pytest.mark.parametrize(
    ("method", "options"),
    [("submit", {"return_state", "wait_for"}), ("map", {"return_state", "wait_for", "deferred"})],
)
def test_prefect_has_no_option_that_we_would_pass_to_the_task(method, options):
    parameters = inspect.signature(getattr(Task, method)).parameters.values()
    assert {each.name for each in parameters if each.kind is each.KEYWORD_ONLY} == options

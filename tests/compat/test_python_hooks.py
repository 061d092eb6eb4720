"""A shared worker has Python's own `__import__`, `print` and `stdout` between our runs."""

import sys
from importlib import import_module
from types import SimpleNamespace

from prefect_hetero._compat.python_hooks import SharedPatch
from tests.support import wait_until

FLOW = """
import builtins, sys
from prefect import flow, task

def patched():
    found = {"__import__": builtins.__import__, "print": builtins.print, "stdout": sys.stdout}
    return sorted(
        name
        for name, value in found.items()
        if type(value).__module__.startswith("prefect") or hasattr(value, "__code__")
    )

@task(log_prints=True)
def look():
    import hooks_helper  # An import inside a task makes the project travel as source.
    return patched()

@flow
def looking():
    return look.submit().result()
"""


def test_the_patches_are_there_during_a_run_and_gone_after_it(cluster, tmp_path, monkeypatch):
    (tmp_path / "hooks_helper.py").write_text("")
    (tmp_path / "hooks_flow.py").write_text(FLOW)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    looking = import_module("hooks_flow").looking.with_options(task_runner=cluster.runner())
    source = FLOW[FLOW.index("def patched") : FLOW.index("@task")]
    code = f"(exec({'import builtins, sys' + chr(10) + source!r}, s := {{}}), s['patched']())[1]"

    def are_gone():
        workers = cluster.client.run(eval, code, {}).values()
        return not any([*workers, cluster.client.run_on_scheduler(eval, code, {})])

    try:
        for _ in range(2):
            assert looking() == ["__import__", "print", "stdout"]
            wait_until(are_gone, "the patches to be gone")
    finally:
        del sys.modules["hooks_flow"]


def test_a_patch_lasts_until_its_last_user_leaves():
    owner = SimpleNamespace(value="stock")
    patch = SharedPatch(owner, "value", lambda stock: f"ours({stock})")
    with patch:
        with patch:
            assert owner.value == "ours(stock)"
        assert owner.value == "ours(stock)"
    assert owner.value == "stock"


def test_a_patch_that_somebody_has_wrapped_is_neither_undone_nor_applied_twice():
    owner = SimpleNamespace(value="stock")
    patch = SharedPatch(owner, "value", lambda stock: f"ours({stock})")
    with patch:
        owner.value = f"theirs({owner.value})"
    with patch:
        assert owner.value == "theirs(ours(stock))"
    assert owner.value == "theirs(ours(stock))"

"""Projects on disk, and what Prefect has recorded of their runs."""

import subprocess
import sys
from contextlib import contextmanager
from importlib import import_module, invalidate_caches
from textwrap import dedent

from prefect import get_client
from prefect.client.schemas.filters import (
    ArtifactFilter,
    FlowRunFilter,
    LogFilter,
)

_PAGE = 200


def init(folder, **options):
    command = [sys.executable, "-m", "prefect_hetero", "init", str(folder)]
    return subprocess.run(command, capture_output=True, text=True, timeout=60, **options)


def write_files(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(dedent(text))
    return folder


@contextmanager
def imported(folder, module):
    """Import a project's module as a new process would, whatever `tasks` this one has."""
    tops = {path.stem for path in folder.iterdir()}

    def take():
        names = [name for name in sys.modules if name.partition(".")[0] in tops]
        return {name: sys.modules.pop(name) for name in names}

    before, writes_bytecode = take(), sys.dont_write_bytecode
    sys.path.insert(0, str(folder))
    sys.dont_write_bytecode = True
    invalidate_caches()
    try:
        yield import_module(module)
    finally:
        sys.path.remove(str(folder))
        sys.dont_write_bytecode = writes_bytecode
        take()
        sys.modules.update(before)


def logs_by_task(run, client=None):
    """Return a flow run's log lines by the name of their task, which is "" for the flow's own."""
    client = client or get_client(sync_client=True)
    tasks = client.read_task_runs(flow_run_filter=FlowRunFilter(id={"any_": [run]}))
    names = {each.id: each.name.rpartition("-")[0] for each in tasks} | {None: ""}
    lines, offset = {}, 0
    while page := client.read_logs(LogFilter(flow_run_id={"any_": [run]}), _PAGE, offset):
        offset += len(page)
        for log in page:
            lines.setdefault(names.get(log.task_run_id), []).append(log.message)
    return lines


def artifacts_of(run, client=None):
    client = client or get_client(sync_client=True)
    found = client.read_artifacts(artifact_filter=ArtifactFilter(flow_run_id={"any_": [run]}))
    return {artifact.key: artifact for artifact in found}

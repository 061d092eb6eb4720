"""The modules that local workers are forked with."""

from importlib.util import find_spec

from prefect_hetero import read_data
from prefect_hetero.preload import worker_preload


def test_every_name_is_a_module_and_the_imported_tasks_are_among_them():
    # The fork server would skip a name that cannot be imported, and only be slower.
    names = worker_preload()
    assert all(map(find_spec, names))
    assert read_data.fn.__module__ in names

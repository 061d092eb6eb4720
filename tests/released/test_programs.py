"""Programs that were written against a release find all that they use."""

import copy
import json
import pkgutil

import pytest

from tests.released.record import HERE
from tests.released.surface import PATHS, breaks, surface

RELEASED = json.loads((HERE / "0.1.0.json").read_text())


def unmoved(described):
    """A class may move, if its old path still leads to it."""
    names = {name: {**each, "path": None} for name, each in described["names"].items()}
    return described | {"names": names}


def test_every_name_argument_default_field_and_flag_is_as_released():
    assert breaks(unmoved(RELEASED), unmoved(surface())) == []


def test_the_paths_that_others_have_stored_lead_to_the_same_things():
    for name, described in RELEASED["names"].items():
        if "path" in described:
            assert pkgutil.resolve_name(described["path"]) is pkgutil.resolve_name(name)
    for path in PATHS:
        assert pkgutil.resolve_name(f"prefect_hetero.{path}")


@pytest.mark.parametrize(
    ("change", "found"),
    [
        (lambda given: given.pop("seed"), "seed is gone"),
        (lambda given: given["test"].update(default="0.25"), "was '0.2', and is '0.25'"),
        (lambda given: given["frame"].update(position=1), "position was 0, and is 1"),
        (lambda given: given.update(time={"required": True}), "time is new and required"),
        (lambda given: given.update(time={"required": False}), None),
    ],
)
def test_a_break_is_noticed_and_an_addition_is_not(change, found):
    changed = copy.deepcopy(RELEASED)
    change(changed["names"]["prefect_hetero.split_data"]["parameters"])
    assert [found in each for each in breaks(RELEASED, changed)] == [True] * bool(found)

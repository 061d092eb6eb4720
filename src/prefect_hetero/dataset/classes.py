"""Decides the order of a label's classes, which XGBoost sees as 0, 1 and so on. No I/O."""

from collections.abc import Hashable, Sequence
from decimal import Decimal

import numpy as np

from prefect_hetero.data.columns import listed
from prefect_hetero.errors import HeteroError
from prefect_hetero.models import categories
from prefect_hetero.models.categories import Level, Levels
from prefect_hetero.models.columns import Columns

MAX_CLASSES = 1024


def as_positive(value: object) -> Level | None:
    """Check the argument `positive`."""
    value = value.item() if isinstance(value, np.generic) else value
    if not isinstance(value, Level | Decimal | None):
        raise HeteroError(f"`positive` must be one of the label's two values, not {value!r}.")
    return float(value) if isinstance(value, Decimal) else value


def check_two(count: int, label: Hashable) -> None:
    if count > 2:
        raise HeteroError(
            f"`positive` needs a label with two classes, but {label!r} has at least {count:,} "
            "values. Leave `positive` out, or make a label of two classes first."
        )


def order_classes(found: Levels, columns: Columns) -> tuple[Levels, list[Level]]:
    """Return the label's values in the order of their codes, and the classes for the metadata.

    A label of 0 and 1 that keeps its order has no classes there: it is its own code.

    >>> order_classes(("churned", "stayed"), Columns((), "y", positive="churned"))
    (('stayed', 'churned'), ['stayed', 'churned'])
    >>> order_classes((1,), Columns((), "y", positive="1"))
    ((0, 1), [])
    """
    label, positive = columns.label, columns.positive
    if positive is None:
        if len(found) > MAX_CLASSES:
            raise HeteroError(
                f"A label of text or categories may have {MAX_CLASSES:,} classes, but {label!r} "
                f"has {len(found):,}: {listed(found)}. If those are meant as numbers, convert "
                "the column first."
            )
        return found, list(found)
    check_two(len(found), label)
    if _is_one(positive) and label not in columns.coded and set(found) <= {0, 1}:
        return (0, 1), []
    (code,) = categories.Codebook(found).codes([positive])
    # A validation set may hold one class only, which need not be the positive one.
    if len(found) == 2 and code not in (0, 1):
        raise HeteroError(
            f"`positive` is {positive!r}, but the label {label!r} has the classes "
            f"{listed(found)}. Give one of those."
        )
    ordered = found[::-1] if code == 0 else found
    return ordered, list(ordered)


def check_same_positive(
    positive: Level, classes: Sequence[Level], name: str, target_name: str
) -> None:
    """Raise if rows with this `positive` are to be coded by classes with another one."""
    if categories.absent([positive], classes[-1:]) if classes else not _is_one(positive):
        raise HeteroError(
            f"The positive class is {classes[-1] if classes else 1!r} in {target_name}, but "
            f"`positive` is {positive!r} for {name}. Give both the same."
        )


def _is_one(positive: Level) -> bool:
    return any(not categories.absent([positive], [one]) for one in (1, True))

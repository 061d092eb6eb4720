"""Chooses the columns of a frame that a model uses, and checks their types. No I/O."""

import re
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from prefect_hetero.data.columns import MOST_LISTED, find, listed
from prefect_hetero.errors import HeteroError
from prefect_hetero.models.categories import Level, Missing

_TEXT = ("str", "object", "large_string")


@dataclass(frozen=True)
class Columns:
    """The columns that go into a matrix, under the names that the frame has for them.

    Attributes:
        coded: The features, and the label, that hold text or categories.
        positive: The class of a two-class label that gets the code 1.
        missing: The value that stands for a missing one in the features.
        fold_group: The column whose equal values stay in one fold of a cross-validation.
        fold_time: The column that puts those folds in order.
        is_folded: Whether the rows are for a cross-validation, which copies a fold's rows, and
            computes metrics from labels and weights in float64.
    """

    features: tuple[Hashable, ...]
    label: Hashable
    weight: Hashable | None = None
    group: Hashable | None = None
    base_margin: tuple[Hashable, ...] = ()
    coded: frozenset[Hashable] = frozenset()
    positive: Level | None = None
    missing: Missing = None
    fold_group: Hashable | None = None
    fold_time: Hashable | None = None
    is_folded: bool = False

    @property
    def all(self) -> list[Hashable]:
        named = [*self.features, self.label, self.weight, self.group, *self.base_margin]
        named += [self.fold_group, self.fold_time]
        return [name for name in dict.fromkeys(named) if name is not None]


def choose_columns(
    dtypes: Mapping[Hashable, Any],
    label: Hashable,
    features: Iterable[Hashable] | None = None,
    exclude: Iterable[Hashable] = (),
    weight: Hashable | None = None,
    group: Hashable | None = None,
    base_margin: Hashable | Iterable[Hashable] | None = None,
    bookkeeping: Collection[str] = (),
) -> Columns:
    """Resolve the user's column names. By default, every column not otherwise used is a feature."""
    (label,) = find([label], dtypes, "label")
    weights = [] if weight is None else find([weight], dtypes, "weight")
    groups = [] if group is None else find([group], dtypes, "group")
    margins = [] if base_margin is None else find(base_margin, dtypes, "base margin")
    for role, names in (("weight", weights), ("group", groups), ("base margin", margins)):
        if label in names:
            raise HeteroError(f"The column {label!r} cannot be both the label and the {role}.")
    excluded = set(find(exclude, dtypes, "excluded"))
    if features is None:
        used = {label, *weights, *groups, *margins}
        named = [name for name in dtypes if name not in used and name not in bookkeeping]
    else:
        named = find(features, dtypes, "feature")
        for role, names in (("label", [label]), ("weight", weights)):
            if names and names[0] in named:
                raise HeteroError(f"The {role} {names[0]!r} is also among the features. Remove it.")
    chosen = tuple(name for name in dict.fromkeys(named) if name not in excluded)
    if not chosen:
        raise HeteroError(
            f"No column is left to be a feature. The data has {listed(dtypes)}. If that is not "
            "what the file holds, check its separator."
        )
    coded = frozenset(name for name in (*chosen, label) if is_coded(dtypes[name]))
    kinds = "a number, a boolean, text or a category"
    check_numeric(dtypes, {label} - coded, f"label must be {kinds}", "Convert it first.")
    check_numeric(
        dtypes,
        [name for name in chosen if name not in coded],
        f"feature must be {kinds}",
        "Make numbers of it, such as the hour of a time, or leave it out with `exclude`.",
    )
    check_numeric(dtypes, weights, "weight must be a number", "Choose another column.")
    check_numeric(dtypes, margins, "base margin must be a number", "Choose another column.")
    weight, group = next(iter(weights), None), next(iter(groups), None)
    return Columns(chosen, label, weight, group, tuple(margins), coded)


def check_numeric(
    dtypes: Mapping[Hashable, Any], names: Iterable[Hashable], rule: str, remedy: str
) -> None:
    if invalid := [name for name in names if not is_numeric(dtypes[name])]:
        found = ", ".join(f"{name!r} is {_kind(dtypes[name])}" for name in invalid[:MOST_LISTED])
        raise HeteroError(f"A {rule}, but {found}. {remedy}")


def is_coded(dtype: Any) -> bool:
    """Return whether a column of this type holds text or categories."""
    return _kind(dtype) == "text" or str(dtype).startswith(("category", "dictionary"))


def booster_names(features: Sequence[str]) -> list[str]:
    """Return unique feature names without `[`, `]` and `<`, which XGBoost rejects.

    >>> booster_names(["size[m]", "size_m_", "age"])
    ['size_m__', 'size_m_', 'age']
    """
    taken, names = set(features), []
    for feature in features:
        name = re.sub(r"[\[\]<]", "_", feature)
        while name != feature and name in taken:
            name += "_"
        taken.add(name)
        names.append(name)
    return names


def is_numeric(dtype: Any) -> bool:
    is_plain = getattr(dtype, "kind", "O") in "biuf"
    return is_plain or str(dtype).lower().startswith(("decimal", "null"))


def _kind(dtype: Any) -> str:
    text = str(dtype)
    return "text" if text.startswith(_TEXT) and not text.startswith("struct") else text

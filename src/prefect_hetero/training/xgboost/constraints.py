"""Turns feature constraints, in any form that users write, into XGBoost's own text. No I/O."""

import ast
import json
from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any

from prefect_hetero.data.columns import listed
from prefect_hetero.errors import HeteroError
from prefect_hetero.models.columns import booster_names
from prefect_hetero.utils.text import did_you_mean


def with_positions(params: Mapping[str, Any], features: Sequence[str]) -> dict[str, Any]:
    """Return the parameters with each constraint by position, as the booster renames some features.

    >>> with_positions({"monotone_constraints": {"b[0]": -1}}, ["a", "b[0]"])
    {'monotone_constraints': '(0,-1)'}
    >>> with_positions({"interaction_constraints": [["b[0]", 0]]}, ["a", "b[0]"])
    {'interaction_constraints': '[[1, 0]]'}
    """
    params = dict(params)
    for name, (convert, form) in _KINDS.items():
        if (given := params.pop(name, None)) is None or (isinstance(given, str) and not given):
            continue
        try:
            value = ast.literal_eval(given) if isinstance(given, str) else given
            params[name] = convert(value, features)
        except (SyntaxError, TypeError, ValueError):
            raise HeteroError(f"{name} must be {form}, but is {given!r}.") from None
    return params


def _monotone(given: Any, features: Sequence[str]) -> str:
    if hasattr(given, "items"):
        by_position = {_position(name, features): sign for name, sign in given.items()}
        signs = [by_position.get(position, 0) for position in range(len(features))]
    else:
        signs = [given] if isinstance(given, Integral) else list(given)
    if not set(signs) <= {-1, 0, 1}:
        raise ValueError(signs)
    if len(signs) > len(features):
        raise HeteroError(
            f"monotone_constraints has {len(signs)} values, but there are {len(features)} "
            f"features: {listed(features)}. Give one for each, or a dict by name."
        )
    return f"({','.join(str(int(sign)) for sign in signs)})"


def _interactions(given: Any, features: Sequence[str]) -> str:
    if any(isinstance(group, str) for group in given):
        raise TypeError(given)
    return json.dumps([[_position(each, features) for each in group] for group in given])


def _position(feature: Any, features: Sequence[str]) -> int:
    for names in (list(features), booster_names(features)):
        if str(feature) in names:
            return names.index(str(feature))
    if isinstance(feature, Integral) and 0 <= int(feature) < len(features):
        return int(feature)
    raise HeteroError(
        f"A constraint names {feature!r}, but the features are {listed(features)}. "
        + (did_you_mean(str(feature), features) or "Remove it.")
    )


_KINDS = {
    "monotone_constraints": (_monotone, "a list of -1, 0 and 1, or a dict of them by feature"),
    "interaction_constraints": (_interactions, "a list of lists of features"),
}

"""Row filters, in the form that `pyarrow` and Dask take. No I/O."""

import operator
from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from prefect_hetero.errors import HeteroError

Condition = tuple[str, str, Any]
# A row is kept if it meets all the conditions of any one group.
Filters = tuple[tuple[Condition, ...], ...]

_COMPARISONS: dict[str, Callable[[Any, Any], Any]] = {
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}
_KERNELS = {
    "==": "equal",
    "!=": "not_equal",
    "<": "less",
    "<=": "less_equal",
    ">": "greater",
    ">=": "greater_equal",
}
_MEMBERSHIPS = ("in", "not in")
_ALIASES = {"=": "==", "is": "==", "is not": "!="}


def parse_filters(filters: Sequence[Any] | None) -> Filters:
    """Accept a list of conditions, or a list of such lists.

    >>> parse_filters([("year", "=", 2024)])
    ((('year', '==', 2024),),)
    """
    if not filters:
        return ()
    try:
        groups = [filters] if isinstance(filters[0][0], str) else filters
        return tuple(tuple(_parse(*condition) for condition in group) for group in groups)
    except (TypeError, LookupError):
        raise HeteroError(
            f"`filters` must look like [('fare', '>', 0)], but is {filters!r}. The operators are "
            f"{', '.join(_COMPARISONS)}, and `in` and `not in` with a list."
        ) from None


def _parse(name: str, op: str, value: Any) -> Condition:
    op = _ALIASES.get(op, op)
    if op in _MEMBERSHIPS and isinstance(value, list | tuple | set | frozenset | range):
        return name, op, tuple(value)
    if op in _COMPARISONS and (value is not None or op in ("==", "!=")):
        return name, op, value
    raise TypeError


def filtered_columns(filters: Filters) -> list[str]:
    return list(dict.fromkeys(name for group in filters for name, _, _ in group))


def may_match(filters: Filters, ranges: Mapping[str, tuple[Any, Any]]) -> bool:
    """Return whether any row could pass, given the minimum and maximum of some columns.

    >>> may_match(parse_filters([("x", ">", 5)]), {"x": (0, 5)})
    False
    """
    return not filters or any(
        all(name not in ranges or _overlaps(op, value, *ranges[name]) for name, op, value in group)
        for group in filters
    )


def _overlaps(op: str, value: Any, low: Any, high: Any) -> bool:
    try:
        if op in ("==", "in"):
            return any(low <= one <= high for one in (value if op == "in" else [value]))
        if op in ("!=", "not in"):
            return bool(low != high or low not in (value if op == "not in" else [value]))
        return bool(_COMPARISONS[op](low if op[0] == "<" else high, value))
    except TypeError:
        return True


def apply_filters(table: pa.Table, filters: Filters) -> pa.Table:
    """Keep the rows that pass. A missing value passes only `== None`."""
    if not filters:
        return table
    groups = [reduce(pc.and_, (_test(table, *each) for each in group)) for group in filters]
    return table.filter(reduce(pc.or_, groups))


def _test(table: pa.Table, name: str, op: str, value: Any) -> pa.ChunkedArray:
    column = table[name]
    if pa.types.is_dictionary(column.type):
        column = column.cast(column.type.value_type)
    present = pc.invert(pc.is_null(column, nan_is_null=True))
    if value is None:
        return pc.invert(present) if op == "==" else present
    try:
        given = pa.array(value if op in _MEMBERSHIPS else [value])
        if pa.types.is_temporal(column.type) or not len(given):
            given = given.cast(column.type)
        if op in _MEMBERSHIPS:
            # `is_in` alone would match the number 1 with the text "1".
            pc.equal(column[:0], given[:0])
            passed = pc.is_in(column, given)
            passed = passed if op == "in" else pc.invert(passed)
        else:
            passed = pc.call_function(_KERNELS[op], [column, given[0]])
    except (pa.ArrowException, OverflowError):
        raise HeteroError(
            f"The filter {(name, op, value)!r} does not fit the column {name!r}, which holds "
            f"{column.type}. Give a value of that type, or declare another type in `dtypes`."
        ) from None
    return pc.and_(pc.fill_null(passed, False), present)

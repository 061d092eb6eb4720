"""`docs/api.md` is up to date, and the text that goes into it is safe Markdown."""

import collections.abc
import difflib
import typing
from typing import Annotated, Literal

import pytest

from docs.generate_api import PAGE, describe, escape, format_type, render, table


def test_the_api_page_is_up_to_date():
    stored, current = PAGE.read_text(encoding="utf-8").splitlines(), render().splitlines()
    changes = "\n".join(difflib.unified_diff(stored, current, "stored", "current", lineterm=""))
    if changes:
        pytest.fail(f"docs/api.md is out of date. Run `make api-docs`.\n\n{changes}", pytrace=False)


@pytest.mark.parametrize(
    ("text", "markdown"),
    [
        ("Reads\n    <b> & *.csv", r"Reads \<b\> \& \*.csv"),
        ("[a](b) `<class>_[0]`", r"\[a\](b) `<class>_[0]`"),
        ("pool_size and _SUCCESS", r"pool_size and \_SUCCESS"),
        ("# one ` tick", r"\# one \` tick"),
    ],
)
def test_text_is_escaped_outside_code_spans(text, markdown):
    assert escape(text) == markdown


def test_a_bar_does_not_end_a_table_cell():
    assert table(["A"], [["`a | b` or c|d"]]).splitlines()[-1] == r"| `a \| b` or c\|d |"


@pytest.mark.parametrize(
    ("annotation", "text"),
    [
        (str | int | None, "int | str | None"),
        (Annotated[str, "one"] | Annotated[int | str, "two"] | None, "int | str | None"),
        (Literal["ucx", "tcp"], 'Literal["tcp", "ucx"]'),
        (typing.Callable[[int], str], "Callable[[int], str]"),
        (collections.abc.Callable[..., dict[str, "int"]], "Callable[..., dict[str, int]]"),
    ],
)
def test_a_type_is_formatted_the_same_however_it_is_written(annotation, text):
    assert format_type(annotation) == text


def test_a_function_is_described_from_its_signature_and_docstring():
    def load(path: str, *, limit: int | None = None) -> bytes:
        """Load a file.

        Args:
            limit: A size,
                as in: 10.

        The rest is ignored.

        Raises:
            OSError: If it is missing.
        """

    assert describe("load", load) == (
        "Functions",
        [
            "```text\nload(path: str, *, limit: int | None = None) -> bytes\n```",
            "Load a file.",
            "The rest is ignored.",
            "| Parameter | Description |\n| --- | --- |\n| `limit` | A size, as in: 10. |",
            "**Raises:**",
            "- `OSError`: If it is missing.",
        ],
    )

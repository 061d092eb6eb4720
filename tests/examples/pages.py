"""The Python examples of the README and the docs, read from the Markdown and run as they stand."""

import ast
import re
from dataclasses import dataclass
from pathlib import Path
from textwrap import dedent

import pytest
from prefect import flow

from tests.support import REPOSITORY

PAGES = {
    path.stem: path
    for pattern in ("*.md", "docs/*.md")
    for path in sorted(REPOSITORY.glob(pattern))
}

_BLOCK = re.compile(r"^ *(```+|~~~+) *(?:python3?|py)\b[^\n]*\n(.*?)^ *\1", re.I | re.M | re.S)


def blocks_in(markdown):
    return [dedent(found[2]) for found in _BLOCK.finditer(markdown)]


def runs(page, number):
    """Give a test, as `example`, the Python block of a page that has this number, from 1."""
    return pytest.mark.parametrize("example", [(page, number)], ids=[page], indirect=True)


@dataclass
class Outcome:
    """What an example has left.

    Attributes:
        names: Its variables.
        values: Those of the statements that are only an expression, as a notebook would show them.
    """

    names: dict
    values: list

    def __getitem__(self, name):
        return self.names[name]


@dataclass
class Example:
    """One block of a page, and the working folder in which it runs."""

    source: str
    folder: Path
    was_used: bool = False

    def move(self, root):
        """Move the paths under an absolute one, where no test may write, into the test's folder."""
        assert f'"{root}/' in self.source, f"The example names nothing under {root}"
        (moved := self.folder / root.lstrip("/")).mkdir(parents=True)
        self.source = self.source.replace(f'"{root}/', f'"{moved}/')
        return moved

    def write(self, name="example.py"):
        (file := self.folder / name).parent.mkdir(exist_ok=True)
        file.write_text(self.source)
        self.was_used = True
        return file

    def run(self, **assumed):
        """Run it like a script, with the names that a fragment takes for granted."""
        file, outcome = str(self.write()), Outcome({"__name__": "__main__", **assumed}, [])
        for statement in ast.parse(self.source).body:
            if isinstance(statement, ast.Expr):
                code = compile(ast.Expression(statement.value), file, "eval")
                outcome.values.append(eval(code, outcome.names))
            else:
                exec(compile(ast.Module([statement], []), file, "exec"), outcome.names)
        return outcome


def in_a_flow(runner, function):
    """Call a function as the body of a flow, which is where a fragment belongs."""
    return flow(function, name="example", task_runner=runner)()

"""Every Python example in the docs has a test."""

from importlib import import_module
from pathlib import Path

from tests.examples.pages import PAGES, blocks_in


def examples_that_are_run():
    found = set()
    for file in Path(__file__).parent.glob("test_*.py"):
        for name, test in vars(import_module(f"tests.examples.{file.stem}")).items():
            marks = getattr(test, "pytestmark", []) if name.startswith("test_") else []
            if not any(mark.name in ("skip", "skipif", "xfail") for mark in marks):
                found.update(mark.args[1][0] for mark in marks if mark.args[:1] == ("example",))
    return found


def test_every_python_block_is_run():
    written = {
        (page, number)
        for page, path in PAGES.items()
        for number, _ in enumerate(blocks_in(path.read_text()), 1)
    }
    assert written == examples_that_are_run(), "Each block needs a test with @runs(page, number)"


def test_a_block_is_found_however_it_is_fenced():
    text = "```sh\nls\n```\n- Item\n  ```py title=a\n  a = 1\n  ```\n~~~Python\nb = 2\n~~~\n"
    assert blocks_in(text) == ["a = 1\n", "b = 2\n"]

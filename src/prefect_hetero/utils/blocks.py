"""A Block that refuses a mistyped field, which Prefect's would keep and ignore."""

import difflib
from pathlib import PurePath
from typing import Any, Self

from prefect.blocks.core import Block
from pydantic import model_validator

from prefect_hetero._compat.dumped_blocks import TYPE, with_secrets


class StrictBlock(Block):
    """The base of our Blocks."""

    @model_validator(mode="before")
    @classmethod
    def _paths_are_text(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        return {key: str(v) if isinstance(v, PurePath) else v for key, v in values.items()}

    @model_validator(mode="before")
    @classmethod
    def _secrets_are_restored(cls, values: Any) -> Any:
        is_dump = isinstance(values, dict) and values.get(TYPE) == cls.get_block_type_slug()
        return with_secrets(values) if is_dump else values

    @model_validator(mode="after")
    def _refuse_unknown_fields(self) -> Self:
        fields = type(self).model_fields
        for name in self.model_extra or ():
            # Prefect adds names of its own when it saves and loads.
            if not name.startswith(("_", "$")) and name != TYPE:
                close = difflib.get_close_matches(name, fields, n=1)
                hint = f"Did you mean {close[0]!r}?" if close else f"It has {', '.join(fields)}."
                raise ValueError(f"{type(self).__name__} has no field {name!r}. {hint}")
        return self

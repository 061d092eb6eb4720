"""The base of our Blocks, and loading any Block by name."""

from pathlib import PurePath
from typing import Any, Self

from prefect.blocks.core import Block
from pydantic import model_validator

from prefect_hetero._compat.dumped_blocks import TYPE, load_block_sync, with_secrets
from prefect_hetero.errors import HeteroError
from prefect_hetero.utils.text import did_you_mean


class StrictBlock(Block):
    """A Block that refuses a mistyped field, which Prefect's would keep and ignore."""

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
                hint = did_you_mean(name, fields) or f"It has {', '.join(fields)}."
                raise ValueError(f"{type(self).__name__} has no field {name!r}. {hint}")
        return self


def load_block(name: str, example: str) -> Block:
    """Load a saved Block by its "type-slug/name". `example` is such a name, for the errors."""
    try:
        return load_block_sync(name)
    except KeyError:
        raise HeteroError(
            f"The Block {name!r} is of a type that is not installed here. "
            "Install its package, such as prefect-aws or prefect-gcp."
        ) from None
    except ValueError as error:
        raise HeteroError(
            f"The Block {name!r} could not be loaded: {str(error).rstrip('.')}. Name one as "
            f"{example!r}; `prefect block ls` lists those that are saved."
        ) from None

"""Blocks as `run_deployment` sends them: a dict of the fields, with the secrets masked.

Prefect adds the private key `_block_document_id` to that of a saved Block. It is the only way back
to the secrets. A Block's saved name is private too, and so is the `_sync` argument that keeps
loading from returning a coroutine in an asynchronous flow.
"""

from typing import Any

from prefect.blocks.core import Block, UnknownBlockType
from pydantic import ValidationError

from prefect_hetero._compat.verify import require

require(
    "prefect.blocks.core:Block._block_document_id",
    "prefect.blocks.core:Block._block_document_name",
)

# What pydantic writes for a secret.
MASK = "**********"
TYPE = "block_type_slug"
_DOCUMENT = "_block_document_id"


def load_reference(reference: Any) -> Any:
    """Load a Block by its document's id, or by what `$ref` holds in a run's parameters."""
    return Block.load_from_ref(reference, _sync=True)  # type: ignore[call-arg]


def saved_name(block: Block) -> str | None:
    """Return the name that a Block was saved or loaded under, without its type."""
    return block._block_document_name


def with_secrets(dumped: dict[str, Any]) -> dict[str, Any]:
    """Return a dumped Block's fields, with each masked one as it is in the saved Block."""
    masked = [name for name, value in dumped.items() if _is_masked(value)]
    if not masked or TYPE not in dumped:
        return dumped
    if not dumped.get(_DOCUMENT):
        raise ValueError(
            f"The {dumped[TYPE]} Block needs its {masked[0]}, but Prefect masks secrets in a "
            "run's parameters. Save the Block first, then pass it or its 'type-slug/name'."
        )
    saved = load_reference(dumped[_DOCUMENT])
    return dumped | {name: getattr(saved, name, None) for name in masked}


def as_block(value: Any) -> Any:
    """Return the Block that a dict stands for. Any other value is returned as it is."""
    if not isinstance(value, dict) or not isinstance(value.get(TYPE), str):
        return value
    try:
        kind = Block.get_block_class_from_key(value[TYPE])
    except UnknownBlockType:
        raise ValueError(
            f"No Block type {value[TYPE]!r} is installed where the flow runs. Install its package."
        ) from None
    return kind(**with_secrets(value))


def reason_of(error: ValueError) -> str:
    """Say why a Block could not be made, without the values that pydantic would quote."""
    if not isinstance(error, ValidationError):
        return str(error)
    return "; ".join(": ".join([*map(str, each["loc"]), each["msg"]]) for each in error.errors())


def _is_masked(value: Any) -> bool:
    if isinstance(value, dict):
        return any(map(_is_masked, value.values()))
    return isinstance(value, str) and value == MASK


def load_block_sync(name: str) -> Block:
    """Load a Block at once. Where an event loop runs, `Block.load` would return a coroutine."""
    block: Block = Block.load(name, _sync=True)  # type: ignore[call-arg, assignment]
    return block

"""Saves the presets on the current Prefect server: `python -m blocks.save`.

Existing Blocks are not overwritten, so running this again keeps your edits. To restore a preset,
delete its Block first.
"""

from prefect import get_client
from prefect.blocks.core import Block
from prefect.exceptions import ObjectNotFound

from blocks.presets import save_presets


def save_if_missing(name: str, block: Block) -> Block:
    slug = block.get_block_type_slug()
    with get_client(sync_client=True) as client:
        try:
            client.read_block_document_by_name(name, slug, include_secrets=False)
        except ObjectNotFound:
            block.save(name)
            print(f"Saved {slug}/{name}")
            return block
    print(f"Kept  {slug}/{name}")
    try:
        return type(block).load(name)
    except ValueError as error:
        print(f"      It cannot be used until it is corrected in the UI: {error}")
        return block


if __name__ == "__main__":
    save_presets(save_if_missing)

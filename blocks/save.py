"""Saves the presets on the current Prefect server: `python -m blocks.save`.

A Block that is there already stays as it is, so running this again keeps your edits. To get a
preset back, delete its Block first.
"""

from prefect import get_client
from prefect.blocks.core import Block
from prefect.exceptions import ObjectNotFound

from blocks.presets import save_presets


def save_unless_there(name: str, block: Block) -> Block:
    kind = block.get_block_type_slug()
    with get_client(sync_client=True) as client:
        try:
            client.read_block_document_by_name(name, kind, include_secrets=False)
        except ObjectNotFound:
            block.save(name)
            print(f"Saved {kind}/{name}")
            return block
    print(f"Kept  {kind}/{name}")
    try:
        return type(block).load(name)
    except ValueError as error:
        print(f"      It cannot be used until it is corrected in the UI: {error}")
        return block


if __name__ == "__main__":
    save_presets(save_unless_there)

"""Names the prefixes of a sequence, for a worker's cache and for a gateway's guess at it."""

from array import array
from hashlib import blake2b

from baton.core.protocol.step import Adapter


def cache_key(salt: str, adapter: Adapter | None) -> str:
    """What besides their tokens two requests must have in common to share KV."""
    return f"{adapter.digest if adapter else ''}/{salt}"


def extend_hashes(
    hashes: list[bytes], tokens: list[int], block_size: int, key: str, num_beyond: int = 0
) -> None:
    """Give `hashes` an entry for each full block of `tokens`, covering all that precedes it.

    A hash also covers `num_beyond` tokens after its block.
    """
    length = block_size + num_beyond
    for start in range(len(hashes) * block_size, len(tokens) - length + 1, block_size):
        parent = hashes[-1] if hashes else blake2b(key.encode()).digest()
        block = array("i", tokens[start : start + length])
        hashes.append(blake2b(parent + block.tobytes(), digest_size=16).digest())

"""Names the prefixes of a sequence, for a worker's cache and for a gateway's guess at it."""

from array import array
from hashlib import blake2b

from baton.core.protocol.step import Adapter


def cache_key(salt: str, adapter: Adapter | None) -> str:
    """What besides their tokens two requests must have in common to share KV."""
    return f"{adapter.digest if adapter else ''}/{salt}"


def extend_hashes(hashes: list[bytes], tokens: list[int], block_size: int, key: str) -> None:
    """Give `hashes` an entry for each full block of `tokens`, covering all that precedes it."""
    for start in range(len(hashes) * block_size, len(tokens) - block_size + 1, block_size):
        parent = hashes[-1] if hashes else blake2b(key.encode()).digest()
        block = array("i", tokens[start : start + block_size])
        hashes.append(blake2b(parent + block.tobytes(), digest_size=16).digest())

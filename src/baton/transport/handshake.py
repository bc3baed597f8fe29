"""Two peers prove that they hold the cluster secret, and compare fingerprints."""

import hmac
import secrets
from typing import TypeVar

import msgspec
from msgspec import Struct

from baton.core.protocol.messages import Hello, find_mismatch
from baton.transport.frames import Frames, LinkError

PROTOCOL_VERSION = 7
_WRONG_SECRET = "the cluster secrets differ"

_T = TypeVar("_T")


class Challenge(Struct, frozen=True):
    protocol: int
    nonce: bytes


class Proof(Struct, frozen=True):
    hello: bytes
    signature: bytes


async def shake_hands(frames: Frames, hello: Hello, secret: str, *, dialed: bool) -> Hello:
    """Return the peer's hello. The accepting end sends its own only to a proven caller."""
    ours = Challenge(PROTOCOL_VERSION, secrets.token_bytes(16))
    frames.write(msgspec.msgpack.encode(ours))
    theirs = _decode(await frames.read(), Challenge)
    if theirs.protocol != ours.protocol:
        raise LinkError(f"the protocol version is {ours.protocol} here and {theirs.protocol} there")

    def sign(by_dialer: bool, hello: bytes) -> bytes:
        nonces = (ours.nonce, theirs.nonce) if dialed else (theirs.nonce, ours.nonce)
        signed = msgspec.msgpack.encode((by_dialer, *nonces, hello))
        return hmac.digest(secret.encode(), signed, "sha256")

    encoded = msgspec.msgpack.encode(hello)
    our_proof = Proof(encoded, sign(dialed, encoded))
    if dialed:
        frames.write(msgspec.msgpack.encode(our_proof))
    proof = _decode(await frames.read(), Proof)
    is_genuine = hmac.compare_digest(proof.signature, sign(not dialed, proof.hello))
    if not dialed:
        frames.write(msgspec.msgpack.encode(our_proof if is_genuine else Proof(b"", b"")))
    if not is_genuine:
        raise LinkError(_WRONG_SECRET)
    peer = _decode(proof.hello, Hello)
    if mismatch := find_mismatch(hello.fingerprint, peer.fingerprint):
        raise LinkError(mismatch)
    return peer


def _decode(body: bytes | memoryview, kind: type[_T]) -> _T:
    try:
        return msgspec.msgpack.decode(body, type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise LinkError(f"it sent a malformed greeting ({error})") from error

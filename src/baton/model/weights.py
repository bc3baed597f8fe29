"""Hands out a checkpoint's tensors by the spec's names, and digests their content on the way."""

import re
from collections.abc import Callable
from copy import copy
from functools import partial

import torch
import xxhash
from torch import Tensor

from baton.errors import SetupError
from baton.kernels.weight import Weight
from baton.model.checkpoint import Checkpoint
from baton.model.formats import rounding, safetensors_files, torch_files
from baton.model.formats.gguf import tensors as gguf_tensors
from baton.model.formats.scheme import read_scheme
from baton.model.formats.stored import Inconsistent, Parts, Stored
from baton.model.spec import DrafterSpec, ModelSpec

_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"
_IN_FLOAT32 = r"\.(gate|conv|conv1d)\.weight$|(fn|position_bias|tid2eid)$"
_REPACKING = 1.15  # Scales and padding may take this much more room in memory than in a file.


class Weights:
    """A checkpoint's tensors, to be taken one at a time so that loading needs little memory.

    With `quantization`, dense matrices are quantized as they are read.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        spec: ModelSpec,
        quantization: str | None = None,
        on_progress: Callable[[float], None] = lambda fraction: None,
    ) -> None:
        scheme = read_scheme(checkpoint.read_json("config.json"))
        if checkpoint.gguf:
            self._all = gguf_tensors.list_tensors(checkpoint.gguf, spec)
        else:
            self._all = safetensors_files.list_tensors(
                checkpoint.weight_files(), spec.names, scheme
            )
        self.dtype = _find_dtype(self._all)
        if spec.drafter:
            self._all |= _list_drafter(checkpoint, spec.drafter)
        self._source = "its metadata" if checkpoint.gguf else "config.json"
        self._quantization, self._on_progress = quantization, on_progress
        self._unread = dict(self._all)
        self._num_read = 0
        self._total_bytes = sum(stored.num_bytes for stored in self._all.values())
        self.digests: dict[str, str] = {}  # of the tensors that this rank or another has taken
        self._known_digests: dict[str, str] = {}
        self.saved_formats = {name: stored.format for name, stored in self._all.items()}
        self.quantized_formats = sorted({s.format for s in self._all.values() if not s.dtype})
        formats = [*self.quantized_formats, *([quantization] if quantization else [])]
        self.fingerprint = {"quantization": ", ".join(formats) or "none"}
        if scheme.method:
            self.fingerprint["quantization"] += f" with {scheme}"

    def __contains__(self, name: str) -> bool:
        return name in self._unread

    @property
    def shapes(self) -> dict[str, str]:
        """Each tensor's size in words. Dense tensors of different dtypes are alike."""
        return {
            name: str(list(own.shape or ()))
            if own.dtype
            else f"{own.num_bytes:,} bytes of {own.format}"
            for name, own in self._all.items()
        }

    def count_bytes(self, dtype: torch.dtype, *, packs_codes: bool) -> dict[str, int]:
        """About how much memory each tensor will take, if dense matrices are held in `dtype`."""

        def count(name: str, stored: Stored) -> float:
            if not stored.dtype:
                num_bytes = stored.num_bytes * _REPACKING
            elif self._quantization and len(stored.shape or ()) > 1:
                num_bytes = stored.num_elements * rounding.BYTES_PER_ELEMENT[self._kind_for(name)]
            else:
                return stored.num_elements * dtype.itemsize
            return num_bytes if packs_codes else max(num_bytes, stored.num_elements * _REPACKING)

        return {name: int(count(name, stored)) for name, stored in self._all.items()}

    def tie_head(self) -> bool:
        """Make the embedding serve as the head, unless the files hold two different tables.

        This is what transformers makes of `tie_word_embeddings`. A tied table is taken and
        digested as the embedding, under whichever of the two names the files have it.
        """
        if (head := self._all.get(_HEAD)) is None:
            return True
        if (embedding := self._all.setdefault(_EMBEDDING, head)) is not head:
            ours, theirs = embedding.read(), head.read()
            if ours.keys() != theirs.keys() or not all(ours[k].equal(theirs[k]) for k in ours):
                return False
            self._total_bytes -= head.num_bytes
        del self._all[_HEAD]
        self._unread = dict(self._all)
        return True

    def digest_all(self) -> dict[str, str]:
        """The digest of each tensor that has not been taken. `take` then digests none again."""
        self._known_digests = {name: _digest(s, s.read()) for name, s in self._unread.items()}
        return self._known_digests

    def digest_whole(self) -> str:
        """What `close` would return after a load, for weights that are only being checked."""
        self.digests = self.digest_all()
        return self.close()

    def check_finite(self) -> None:
        """A training run that has diverged saves NaN, which would fail every request."""
        for name, stored in self._all.items():
            for part in stored.read().values():
                is_float = part.is_floating_point() and part.itemsize > 1
                if is_float and not all(bound.isfinite() for bound in torch.aminmax(part)):
                    raise SetupError(
                        f"Tensor {self._show(name)} has values that are NaN or infinite."
                    )

    def reopen(self) -> "Weights":
        """The tensors that have not been taken, to be read and digested independently."""
        again = copy(self)
        again._unread, again.digests, again._known_digests = self._unread.copy(), {}, {}
        return again

    def take(self, name: str, *shape: int) -> Tensor:
        """A tensor that is to be dense, such as a norm, a bias or a router."""
        decoded = _decode(*self._take(name, shape), shape)
        return decoded.dequantize() if isinstance(decoded, Weight) else decoded

    def take_weight(
        self, name: str, *shape: int, is_transposed: bool = False
    ) -> Callable[..., Weight]:
        """See `Loader.weight`. MXFP4 has the inputs last even where dense tensors do not."""
        if is_transposed and name in self and self._unread[name].format != "MXFP4":
            stored, parts = self._take(name, (*shape[:-2], shape[-1], shape[-2]))
            if not stored.dtype:
                raise SetupError(f"Tensor {stored.name} is not supported in {stored.format}.")
            parts = {part: tensor.mT for part, tensor in parts.items()}
        else:
            stored, parts = self._take(name, shape)
        for tensor in parts.values():
            if tensor.shape[: len(shape) - 2] != shape[:-2]:
                raise SetupError(f"Tensor {stored.name} is not a stack of {shape[0]} experts.")
        return partial(self._read_weight, self._kind_for(name), stored, parts, shape[-2:])

    def close(self) -> str:
        """Returns one digest of all tensors. An unread tensor means an unknown model option."""
        for name in sorted(self._unread.keys() - self.digests.keys()):
            if not self._is_idle_bias(name):
                raise SetupError(f"The checkpoint's tensor {self._show(name)} is not supported.")
        digests = sorted(own for own in self.digests.items() if not self._is_idle_bias(own[0]))
        return xxhash.xxh3_128_hexdigest(repr(digests).encode())

    def _take(self, name: str, shape: tuple[int, ...]) -> tuple[Stored, Parts]:
        if (stored := self._unread.pop(name, None)) is None:
            raise SetupError(f"The checkpoint has no tensor {name}.")
        if stored.shape not in (None, shape):
            raise SetupError(
                f"Tensor {stored.name} has shape {list(stored.shape or ())}; {self._source} "
                f"implies {list(shape)}."
            )
        parts = stored.read()
        self.digests[name] = self._known_digests.get(name) or _digest(stored, parts)
        self._num_read += stored.num_bytes
        self._on_progress(self._num_read / self._total_bytes)
        return stored, parts

    def _read_weight(
        self, kind: str, stored: Stored, parts: Parts, shape: tuple[int, ...], *index: int
    ) -> Weight:
        decoded = _decode(stored, {part: tensor[index] for part, tensor in parts.items()}, shape)
        if isinstance(decoded, Weight) or not self._quantization:
            return Weight.of(decoded)
        return rounding.quantize(decoded, kind)

    def _kind_for(self, name: str) -> str:
        """The embeddings and the head lose too much at 4 bits."""
        is_table = name.endswith(_HEAD) or ".embed_tokens" in name
        return "int8" if is_table else self._quantization or ""

    def _is_idle_bias(self, name: str) -> bool:
        """AutoGPTQ saves a bias of zeros for a matrix that has none."""
        is_of_gptq = self.saved_formats.get(name.removesuffix("bias") + "weight") == "GPTQ"
        return is_of_gptq and not any(map(Tensor.any, self._all[name].read().values()))

    def _show(self, name: str) -> str:
        saved_name = self._unread[name].name
        return saved_name if saved_name.isprintable() else f"{saved_name!r:.80}"


def _list_drafter(model: Checkpoint, drafter: DrafterSpec) -> dict[str, Stored]:
    checkpoint = Checkpoint.find(drafter.source) if drafter.source else model
    if drafter.source and (file := checkpoint.pickled_weights()):
        tensors = torch_files.list_tensors(file, drafter.names)
    else:
        scheme = read_scheme(checkpoint.read_json("config.json"))
        tensors = safetensors_files.list_tensors(checkpoint.weight_files(), drafter.names, scheme)
    if not tensors:
        raise SetupError(f"{checkpoint.name} was saved without its {drafter.method} layer.")
    return tensors


def _find_dtype(tensors: dict[str, Stored]) -> torch.dtype:
    """That of the largest dense matrix. Small ones that GGUF has in float32 do not count."""
    matrices = (
        stored
        for name, stored in tensors.items()
        if stored.dtype and len(stored.shape or ()) > 1 and not re.search(_IN_FLOAT32, name)
    )
    largest = max(matrices, key=lambda stored: stored.num_elements, default=None)
    return (largest and largest.dtype) or torch.bfloat16


def _decode(stored: Stored, parts: Parts, shape: tuple[int, ...]) -> Weight | Tensor:
    try:
        decoded = stored.decode(parts, shape)
        for factor in decoded.factors if isinstance(decoded, Weight) else ():
            if factor.values.is_floating_point() and not factor.values.float().isfinite().all():
                raise Inconsistent("has a scale that is infinite or NaN")
    except Inconsistent as error:
        raise SetupError(f"Tensor {stored.name} ({stored.format}) {error}.") from None
    return decoded


def _digest(stored: Stored, parts: Parts) -> str:
    digest = xxhash.xxh3_128(stored.format.encode())
    for name, tensor in sorted(parts.items()):
        digest.update(f"{name} {tensor.dtype} {tensor.shape}".encode())
        digest.update(tensor.flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()

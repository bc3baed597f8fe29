"""Reads tensors from safetensors files, and digests their content on the way."""

import math
from collections.abc import Callable
from copy import copy
from pathlib import Path

import torch
import xxhash
from safetensors import SafetensorError, safe_open
from torch import Tensor

from baton.errors import SetupError
from baton.model.spec import TensorNames

_DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}
_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"


class Weights:
    """A checkpoint's tensors, to be taken one at a time so that loading needs little memory."""

    def __init__(
        self, files: list[Path], names: TensorNames, on_progress: Callable[[float], None]
    ) -> None:
        self._on_progress = on_progress
        self._unread: dict[str, tuple[Path, str]] = {}  # each tensor's file, and its name there
        self.digests: dict[str, str] = {}  # of the tensors that this rank or another has taken
        self._sizes: dict[str, int] = {}
        self._known_digests: dict[str, str] = {}
        self.dtypes: dict[str, torch.dtype] = {}
        for file in files:
            for name, saved_name, dtype, size in _list_tensors(file, names):
                if self._unread.setdefault(name, (file, saved_name))[1] != saved_name:
                    other = self._unread[name][1]
                    raise SetupError(f"The checkpoint has both {other} and {saved_name}.")
                self._unread[name] = file, saved_name
                self.dtypes[name], self._sizes[name] = dtype, size
        if not self.dtypes:
            raise SetupError(f"{files[0]} holds no tensors.")
        self.dtype = self.dtypes[max(self._sizes, key=self._sizes.__getitem__)]
        self.num_parameters = sum(self._sizes.values())
        self._num_read = 0

    def __contains__(self, name: str) -> bool:
        return name in self._unread

    def tie_head(self) -> bool:
        """Make the embedding serve as the head, unless the files hold two different tables.

        This is what transformers makes of `tie_word_embeddings`. A tied table is taken and
        digested as the embedding, under whichever of the two names the files have it.
        """
        if _HEAD not in self._unread:
            return True
        if _EMBEDDING not in self._unread:
            self._unread[_EMBEDDING] = self._unread.pop(_HEAD)
            self._sizes[_EMBEDDING] = self._sizes.pop(_HEAD)
            return True
        if not torch.equal(_read(*self._unread[_EMBEDDING]), _read(*self._unread[_HEAD])):
            return False
        del self._unread[_HEAD]
        self.num_parameters -= self._sizes.pop(_HEAD)
        return True

    def digest_all(self) -> dict[str, str]:
        """The digest of each tensor that has not been taken. `take` then digests none again."""
        self._known_digests = {name: _digest(_read(*at)) for name, at in self._unread.items()}
        return self._known_digests

    def reopen(self) -> "Weights":
        """The tensors that have not been taken, to be read and digested independently."""
        again = copy(self)
        again._unread, again.digests, again._known_digests = self._unread.copy(), {}, {}
        return again

    def take(self, name: str, *shape: int) -> Tensor:
        if name not in self._unread:
            raise SetupError(f"The checkpoint has no tensor {name}.")
        file, saved_name = self._unread.pop(name)
        tensor = _read(file, saved_name)
        if tensor.shape != shape:
            raise SetupError(
                f"Tensor {saved_name} has shape {list(tensor.shape)}; config.json implies "
                f"{list(shape)}."
            )
        self.digests[name] = self._known_digests.get(name) or _digest(tensor)
        self._num_read += self._sizes[name]
        self._on_progress(self._num_read / self.num_parameters)
        return tensor

    def close(self) -> str:
        """Returns one digest of all tensors. An unread tensor means an unknown model option."""
        for name in sorted(self._unread.keys() - self.digests.keys()):
            raise SetupError(f"The checkpoint's tensor {self._unread[name][1]} is not supported.")
        return xxhash.xxh3_128_hexdigest(repr(sorted(self.digests.items())).encode())


def _digest(tensor: Tensor) -> str:
    return xxhash.xxh3_128_hexdigest(tensor.flatten().view(torch.uint8).numpy().data)


def _read(path: Path, name: str) -> Tensor:
    # A file that stayed open would keep every page read so far in this process's memory.
    with safe_open(path, framework="pt") as file:
        tensor: Tensor = file.get_tensor(name)
    return tensor


def _list_tensors(path: Path, names: TensorNames) -> list[tuple[str, str, torch.dtype, int]]:
    """Each tensor that is used: its name in the spec and in the file, its dtype and its size."""
    tensors = []
    try:
        with safe_open(path, framework="pt") as file:
            for saved_name in file.keys():  # noqa: SIM118 (the file is not iterable)
                name = names.translate(saved_name)
                if name is None or name.endswith("rotary_emb.inv_freq"):
                    continue  # Older checkpoints store frequencies that the config implies.
                header = file.get_slice(saved_name)
                if (dtype := _DTYPES.get(header.get_dtype())) is None:
                    raise SetupError(
                        f"Tensor {saved_name} is {header.get_dtype()}; Baton reads bfloat16, "
                        "float16 and float32."
                    )
                if size := math.prod(header.get_shape()):  # A part of width 0 saves empty tensors.
                    tensors.append((name, saved_name, dtype, size))
    except (SafetensorError, OSError) as error:
        raise SetupError(f"Cannot read {path}: {error}.") from error
    return tensors

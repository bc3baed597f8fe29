"""Reads tensors from safetensors files, and digests their content on the way."""

import math
from collections.abc import Callable
from pathlib import Path

import torch
import xxhash
from safetensors import SafetensorError, safe_open
from torch import Tensor

from baton.errors import SetupError

_DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}


class Weights:
    """A checkpoint's tensors, to be taken one at a time so that loading needs little memory."""

    def __init__(self, files: list[Path], on_progress: Callable[[float], None]) -> None:
        self._on_progress = on_progress
        self._unread: dict[str, Path] = {}
        self.digests: dict[str, str] = {}  # of the tensors that this rank or another has taken
        self._sizes: dict[str, int] = {}
        dtypes: dict[str, torch.dtype] = {}
        for file in files:
            for name, dtype, size in _list_tensors(file):
                self._unread[name], dtypes[name], self._sizes[name] = file, dtype, size
        if not dtypes:
            raise SetupError(f"{files[0]} holds no tensors.")
        self.dtype = dtypes[max(self._sizes, key=self._sizes.__getitem__)]
        self.num_parameters = sum(self._sizes.values())
        self._num_read = 0

    def take(self, name: str, *shape: int) -> Tensor:
        if name not in self._unread:
            raise SetupError(f"The checkpoint has no tensor {name}.")
        # A file that stayed open would keep every page read so far in this process's memory.
        with safe_open(self._unread.pop(name), framework="pt") as file:
            tensor: Tensor = file.get_tensor(name)
        if tensor.shape != shape:
            raise SetupError(
                f"Tensor {name} has shape {list(tensor.shape)}; config.json implies {list(shape)}."
            )
        self.digests[name] = xxhash.xxh3_128_hexdigest(tensor.view(torch.uint8).numpy().data)
        self._num_read += self._sizes[name]
        self._on_progress(self._num_read / self.num_parameters)
        return tensor

    def close(self) -> str:
        """The digest of all in `digests`. A tensor left over betrays an unknown option."""
        taken = {*self.digests, "lm_head.weight"}  # Tied heads are saved too.
        for name in sorted(self._unread.keys() - taken):
            raise SetupError(f"The checkpoint's tensor {name} is not supported.")
        return xxhash.xxh3_128_hexdigest(repr(sorted(self.digests.items())).encode())


def _list_tensors(path: Path) -> list[tuple[str, torch.dtype, int]]:
    tensors = []
    try:
        with safe_open(path, framework="pt") as file:
            for name in file.keys():  # noqa: SIM118 (the file is not iterable)
                if name.endswith("rotary_emb.inv_freq"):
                    continue  # Older checkpoints store what the configuration implies.
                header = file.get_slice(name)
                if header.get_dtype() not in _DTYPES:
                    raise SetupError(
                        f"Tensor {name} is {header.get_dtype()}; Baton reads bfloat16, float16 "
                        "and float32."
                    )
                tensors.append((name, _DTYPES[header.get_dtype()], math.prod(header.get_shape())))
    except (SafetensorError, OSError) as error:
        raise SetupError(f"Cannot read {path}: {error}.") from error
    return tensors

"""Lists the tensors of safetensors files, and joins a quantized matrix's parts under one name."""

import math
import re
from collections import defaultdict
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from safetensors import SafetensorError, safe_open
from torch import Tensor

from baton.errors import SetupError
from baton.model.formats import safetensors_decoders as decoders
from baton.model.formats.scheme import Scheme
from baton.model.formats.stored import DENSE_FORMATS, Parts, Stored, is_dense
from baton.model.spec import TensorNames

_DTYPES = {format: dtype for dtype, format in DENSE_FORMATS.items()}
_MAX_BYTES_PER_OPEN = 32 << 20

# Each entry is a pattern and a suffix. Group 1 plus the suffix is the matrix's name, and group 2 is
# the part's name.
_PART_NAMES = (
    (r"(.*\.weight)_(packed|scale|scale_inv|scale_2|global_scale|zero_point|g_idx|shape)", ""),
    (r"(.*)\.(qweight|qzeros|scales|g_idx)", ".weight"),
    (r"(.*_proj)_(blocks|scales|scale_inv)", ""),  # of stacked experts
    (r"(.*\.w(?:[123]|kv|[qo]_[ab]))\.(scale)", ".weight"),  # in DeepSeek's own files
)

# Baton scales activations and KV as they come, so it has no use for scales from a calibration.
_CALIBRATION = r"[._](input|output|activation|[qkv]|kv|prob)_(scale|global_scale|zero_point)$"


class _Header(NamedTuple):
    path: Path
    name: str
    dtype: str
    shape: tuple[int, ...]

    @property
    def is_dense(self) -> bool:
        return self.dtype in _DTYPES and is_dense(self.name, _DTYPES[self.dtype])


class _Reader:
    """Reads tensors, and opens a file again only now and then.

    Opening a file parses its whole header, which in a mixture of experts lists thousands of
    tensors. But an open file keeps every page that has been read in this process's memory.
    """

    def __init__(self) -> None:
        self._file: Any = None
        self._identity: object = None
        self._num_bytes = 0  # read since the file was opened

    def read(self, headers: dict[str, _Header]) -> Parts:
        return {part: self._read_one(header.path, header.name) for part, header in headers.items()}

    def _read_one(self, path: Path, name: str) -> Tensor:
        try:
            status = path.stat()  # Reading an open file that has shrunk would kill the process.
            identity = path, status.st_ino, status.st_size, status.st_ctime_ns
            if identity != self._identity or self._num_bytes > _MAX_BYTES_PER_OPEN:
                self._file = safe_open(path, framework="pt")
                self._identity, self._num_bytes = identity, 0
            tensor: Tensor = self._file.get_tensor(name)
        except (SafetensorError, OSError, RuntimeError) as error:
            raise SetupError(f"Cannot read {name} in {path}: {error}.") from error
        self._num_bytes += tensor.nbytes
        return tensor


def list_tensors(files: list[Path], names: TensorNames, scheme: Scheme) -> dict[str, Stored]:
    """The tensors that are used, by their names in the spec."""
    headers = [header for file in files for header in _read_headers(file)]
    if not headers:
        raise SetupError(f"{files[0]} holds no tensors.")
    is_quantized = scheme.method or any(
        _split_name(header.name)[1] != "weight" for header in headers
    )
    wholes: defaultdict[str, dict[str, _Header]] = defaultdict(dict)
    for header in headers:
        if not (is_quantized and re.search(_CALIBRATION, header.name)):
            whole, part = _split_name(header.name)
            wholes[whole][part] = header
    tensors: dict[str, Stored] = {}
    reader = _Reader()
    for whole, parts in wholes.items():
        name = names.translate(whole)
        if name is None or name.endswith("rotary_emb.inv_freq"):
            continue  # Older checkpoints store frequencies that the config implies.
        if name in tensors:
            raise SetupError(f"The checkpoint has both {tensors[name].name} and {whole}.")
        tensors[name] = _describe(whole, parts, scheme, reader)
    return tensors


def _split_name(name: str) -> tuple[str, str]:
    for pattern, ending in _PART_NAMES:
        if match := re.fullmatch(pattern, name):
            return match[1] + ending, match[2]
    return name, "weight"


def _describe(name: str, parts: dict[str, _Header], scheme: Scheme, reader: _Reader) -> Stored:
    largest = max(parts.values(), key=lambda header: math.prod(header.shape))
    read, count = partial(reader.read, parts), math.prod(largest.shape)
    if parts.keys() == {"weight"}:
        if not largest.is_dense:
            raise SetupError(
                f"Tensor {name} is {largest.dtype} and has no scales; Baton reads bfloat16, "
                "float16, float32 and quantized weights."
            )
        return Stored.dense(name, _DTYPES[largest.dtype], largest.shape, read)
    if not (found := decoders.find({part: h.dtype for part, h in parts.items()}, scheme)):
        if "weight" in parts and parts["weight"].is_dense:
            extra = next(header.name for part, header in parts.items() if part != "weight")
            raise SetupError(f"The checkpoint's tensor {extra} is not supported.")
        listed = ", ".join(f"{header.name} ({header.dtype})" for header in parts.values())
        raise SetupError(f"These tensors form no quantized weight that Baton knows: {listed}.")
    num_bytes = sum(math.prod(h.shape) * _item_size(h.dtype) for h in parts.values())
    return Stored(
        name=name,
        format=found.name,
        dtype=None,
        shape=None,
        num_elements=count * _item_size(largest.dtype) * (2 if found.is_packed else 1),
        num_bytes=num_bytes,
        read=read,
        decode=partial(found.decode, scheme),
    )


def _item_size(dtype: str) -> int:
    bits = re.search(r"\d+", dtype)
    return max(1, int(bits[0]) // 8) if bits else 1


def _read_headers(path: Path) -> list[_Header]:
    try:
        with safe_open(path, framework="pt") as file:
            slices = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
            headers = [
                _Header(path, name, own.get_dtype(), tuple(own.get_shape()))
                for name, own in slices.items()
            ]
    except (SafetensorError, OSError) as error:
        raise SetupError(f"Cannot read {path}: {error}.") from error
    return [header for header in headers if math.prod(header.shape)]  # A part may have width 0.

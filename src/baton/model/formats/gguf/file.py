"""Reads the header of a GGUF file, and checks that each tensor lies within the file.

The `gguf` package has a reader too, but it makes an array of each string. That takes seconds for a
vocabulary, in every process of a server.
"""

import math
import mmap
import re
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, GGUFValueType
from numpy.typing import NDArray

from baton.errors import SetupError

SPLIT_NAME = re.compile(r"(.*)-(\d{5})-of-(\d{5})(\.gguf)", re.IGNORECASE)

_NUMBERS = "BbHhIif?--Qqd"  # struct's code for each GGUFValueType
_MAX_DIMENSIONS = 4


@dataclass(frozen=True)
class TensorInfo:
    path: Path
    type: GGMLQuantizationType
    shape: tuple[int, ...]  # as torch has it, with the inputs last
    offset: int

    @property
    def num_bytes(self) -> int:
        block_size, block_bytes = GGML_QUANT_SIZES[self.type]
        return math.prod(self.shape) // block_size * block_bytes

    def map(self) -> NDArray[np.uint8]:
        """The bytes of each row."""
        try:
            data = np.memmap(self.path, np.uint8, "c", self.offset, self.num_bytes)
        except (OSError, ValueError) as error:
            raise SetupError(f"Cannot read {self.path}: {error}.") from error
        return np.asarray(data).reshape(*self.shape[:-1], -1)


@dataclass(frozen=True)
class GgufFile:
    path: Path  # of the first part, if it is split
    metadata: dict[str, Any]
    tensors: dict[str, TensorInfo]

    @classmethod
    def open(cls, path: Path) -> "GgufFile":
        metadata, tensors = _read(path)
        count, name = metadata.get("split.count") or 1, SPLIT_NAME.fullmatch(path.name)
        if count == 1:
            return cls(path, metadata, tensors)
        if not name or (int(name[2]), int(name[3])) != (1, count):
            raise SetupError(
                f"{path} is one part of a split model. Give the first part, whose name ends in "
                "-00001-of-NNNNN.gguf, and keep the others beside it."
            )
        for number in range(2, int(name[3]) + 1):
            tensors |= _read(path.with_name(f"{name[1]}-{number:05}-of-{name[3]}{name[4]}"))[1]
        return cls(path, metadata, tensors)

    @property
    def is_quantized(self) -> bool:
        return any(GGML_QUANT_SIZES[info.type][0] > 1 for info in self.tensors.values())

    def get(self, key: str, kind: type, default: Any = ...) -> Any:
        """An entry of the metadata, which must be there unless it has a default."""
        if (value := self.metadata.get(key, default)) is ...:
            raise SetupError(f"Its metadata lacks {key}.")
        if value is not default and not isinstance(value, (int, float) if kind is float else kind):
            raise SetupError(f"Its {key} is no {kind.__name__}, but a {type(value).__name__}.")
        return value


class _Header:
    def __init__(self, data: mmap.mmap) -> None:
        self._data = data
        self.position = 0

    def take(self, num_bytes: int) -> bytes:
        start, self.position = self.position, self.position + num_bytes
        if self.position > len(self._data):
            raise ValueError("it ends within its header, so it is cut short or damaged")
        return self._data[start : self.position]

    def numbers(self, code: str, count: int) -> list[Any]:
        data = self.take(count * struct.calcsize(code))
        return list(struct.unpack(f"<{count}{code}", data))

    def integer(self, num_bytes: int) -> int:
        return int.from_bytes(self.take(num_bytes), "little")

    def string(self) -> str:
        return self.take(self.integer(8)).decode(errors="replace")

    def value(self) -> Any:
        if (kind := self.integer(4)) == GGUFValueType.ARRAY:
            return self._values(self.integer(4), self.integer(8))
        return self._values(kind, 1)[0]

    def _values(self, kind: int, count: int) -> list[Any]:
        if kind == GGUFValueType.STRING:
            return [self.string() for _ in range(count)]
        if kind >= len(_NUMBERS) or kind == GGUFValueType.ARRAY:
            raise ValueError(f"its metadata has a value of the unknown type {kind}")
        return self.numbers(_NUMBERS[kind], count)


def _read(path: Path) -> tuple[dict[str, Any], dict[str, TensorInfo]]:
    try:
        with path.open("rb") as file:
            if file.read(4) != b"GGUF":
                raise ValueError("it is not a GGUF file; a download may have failed")
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
                return _parse(path, _Header(data), len(data))
    except OSError as error:
        raise SetupError(f"Cannot read {path}: {error.strerror}.") from error
    except ValueError as error:
        raise SetupError(f"Cannot read {path}: {error}.") from error


def _parse(path: Path, header: _Header, size: int) -> tuple[dict[str, Any], dict[str, TensorInfo]]:
    if (version := header.numbers("I", 2)[1]) not in (2, 3):
        raise ValueError(f"it has GGUF version {version}; Baton reads 2 and 3, in little-endian")
    num_tensors, num_entries = header.numbers("Q", 2)
    metadata = {header.string(): header.value() for _ in range(num_entries)}
    listed = [_list_tensor(header) for _ in range(num_tensors)]
    alignment = metadata.get("general.alignment", 32)
    if not isinstance(alignment, int) or alignment < 1 or alignment % 8:
        raise ValueError("its general.alignment is no multiple of 8")
    end = header.position + -header.position % alignment
    start, tensors = end, {}
    for offset, name, kind, shape in sorted(listed):
        if name in tensors or start + offset != end:
            raise ValueError(f"its tensor {name!r:.80} does not begin where the one before it ends")
        tensors[name] = TensorInfo(path, kind, shape, end)
        if (end := end + tensors[name].num_bytes) > size:
            raise ValueError(
                f"it is cut short, since tensor {name!r:.80} lies past its {size:,} bytes"
            )
        end += -end % alignment
    return metadata, tensors


def _list_tensor(header: _Header) -> tuple[int, str, GGMLQuantizationType, tuple[int, ...]]:
    name, num_dimensions = header.string(), header.integer(4)
    if not 1 <= num_dimensions <= _MAX_DIMENSIONS:
        raise ValueError(f"its tensor {name!r:.80} has {num_dimensions} dimensions")
    shape = tuple(reversed(header.numbers("Q", num_dimensions)))
    if (number := header.integer(4)) not in GGML_QUANT_SIZES:
        raise ValueError(f"its tensor {name!r:.80} has the unknown type {number}")
    kind = GGMLQuantizationType(number)
    if 0 in shape or shape[-1] % GGML_QUANT_SIZES[kind][0]:
        raise ValueError(
            f"its tensor {name!r:.80} cannot have the shape {list(shape)} in {kind.name}"
        )
    return header.integer(8), name, kind, shape

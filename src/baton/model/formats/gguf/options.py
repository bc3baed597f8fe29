"""Reads the options in a GGUF file's metadata, and remembers which have been read."""

import math
from typing import Any

from baton.errors import SetupError, Unsupported
from baton.model.formats.gguf.file import GgufFile

Config = dict[str, Any]


class Options:
    """The keys under the architecture's name."""

    def __init__(self, file: GgufFile) -> None:
        self.file, self.prefix = file, f"{file.metadata['general.architecture']}."
        self.unread = {key for key in file.metadata if key.startswith(self.prefix)}
        self._largest = max((n for info in file.tensors.values() for n in info.shape), default=0)

    def get(self, key: str, kind: type, default: Any = ...) -> Any:
        self.unread.discard(self.prefix + key)
        value = self.file.get(self.prefix + key, kind, default)
        if isinstance(value, float) and not 0 <= value < math.inf:
            raise Unsupported(f"{self.prefix}{key} {value}")
        return value

    def get_positive(self, key: str, kind: type, default: Any = ...) -> Any:
        if (value := self.get(key, kind, default)) <= 0:
            raise Unsupported(f"{self.prefix}{key} {value}")
        return value

    def get_size(self, key: str, default: Any = ...) -> int:
        """Some sizes decide how long a spec takes to build, so all are checked before that."""
        if (size := self.get_positive(key, int, default)) > self._largest:
            raise SetupError(f"Its {self.prefix}{key}, {size}, is larger than any of its tensors.")
        return int(size)

    def get_each(self, key: str, num_layers: int, default: Any = ...) -> list[int]:
        """An option that has one value, or one for each layer."""
        found = self.get(key, object, default)
        values = found if isinstance(found, list) else [found] * num_layers
        if len(values) < num_layers or not all(isinstance(value, int) for value in values):
            raise SetupError(f"Its {self.prefix}{key} is not an int for each layer.")
        return values[:num_layers]

    def expect(self, key: str, value: object) -> None:
        if (found := self.get(key, type(value), value)) != value:
            raise Unsupported(f"{self.prefix}{key} {found}")


def shortest(value: float) -> float:
    """A float32 as it was written before the conversion, such as 0.7 for 0.699999988."""
    return value if isinstance(value, int) else float(f"{value:.7g}")

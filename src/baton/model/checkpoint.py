"""Finds a model's files, in a folder or on the Hugging Face hub."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from baton.errors import SetupError
from baton.model import hub

_WEIGHTS = "model.safetensors"
_INDEX_SUFFIX = ".index.json"


@dataclass(frozen=True)
class Checkpoint:
    name: str
    folder: Path
    from_hub: bool

    @classmethod
    def find(cls, name: str, revision: str | None = None) -> "Checkpoint":
        """Locate a model, fetching its configuration and tokenizer but not its weights."""
        path = Path(name).expanduser()
        if path.is_dir():
            checkpoint = cls(name, path, from_hub=False)
        elif path.exists() or name.startswith(("/", ".", "~")):
            raise SetupError(f"Unknown model {name!r}: it is not a folder.")
        else:
            checkpoint = cls(name, hub.fetch_small_files(name, revision), from_hub=True)
        if checkpoint.has("adapter_config.json"):  # transformers would apply that adapter.
            raise SetupError(
                f"{name!r} has an adapter_config.json. Serve the base model from a folder "
                "without that file, and give the adapter to --lora-modules."
            )
        if not checkpoint.has("config.json"):
            raise SetupError(f"{name!r} is not a model: it has no config.json.")
        return checkpoint

    def has(self, file: str) -> bool:
        return (self.folder / file).is_file()

    def read_json(self, file: str) -> dict[str, Any]:
        """The object in one of the model's files; empty if there is no such file."""
        try:
            content = json.loads((self.folder / file).read_bytes())
        except FileNotFoundError:
            return {}
        except (OSError, ValueError) as error:
            raise SetupError(f"Cannot read {file} of {self.name}: {error}.") from error
        if not isinstance(content, dict):
            raise SetupError(f"Cannot read {file} of {self.name}: it is not a JSON object.")
        return content

    @property
    def has_weights(self) -> bool:
        return all(map(self.has, self._weight_names()))

    def weight_files(self) -> list[Path]:
        """The safetensors files, which are downloaded where they are missing."""
        if self.from_hub and not self.has_weights:
            # The hub may have a whole file, which makes the shards of an index needless.
            hub.fetch_weights(self.name, self.folder, [self._main_file()])
            hub.fetch_weights(self.name, self.folder, self._weight_names())
        names = self._weight_names()
        for name in names:
            if not self.has(name):
                raise SetupError(f"{self.name} has no {name}; Baton reads safetensors only.")
        return [self.folder / name for name in names]

    def _main_file(self) -> str:
        """config.json may name another file or index than the usual one."""
        named = self.read_json("config.json").get("transformers_weights")
        return self._check_name(named or _WEIGHTS)

    def _weight_names(self) -> list[str]:
        """As in transformers, a whole file wins over an index, which an older save may leave."""
        file = self._main_file()
        if file == _WEIGHTS and not self.has(file) and self.has(file + _INDEX_SUFFIX):
            file += _INDEX_SUFFIX
        if not file.endswith(_INDEX_SUFFIX):
            return [file]
        shards = self.read_json(file).get("weight_map")
        if not shards or not isinstance(shards, dict):
            raise SetupError(f"The {file} of {self.name} is missing or has no weight_map.")
        return sorted(set(map(self._check_name, shards.values())))

    def _check_name(self, file: object) -> str:
        if not isinstance(file, str) or Path(file).is_absolute() or ".." in Path(file).parts:
            raise SetupError(
                f"Cannot read the weights of {self.name}: {file!r} is not a file in its folder."
            )
        return file

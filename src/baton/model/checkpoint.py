"""Finds a model's files, in a folder, in a GGUF file or on the Hugging Face hub."""

import json
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from baton.errors import SetupError
from baton.model import hub
from baton.model.formats.gguf.file import GgufFile
from baton.model.formats.scheme import read_scheme

_WEIGHTS = "model.safetensors"
_INDEX_SUFFIX = ".index.json"
_PICKLED = "pytorch_model.bin"


@dataclass(frozen=True)
class Checkpoint:
    name: str
    folder: Path
    from_hub: bool
    gguf: GgufFile | None = None  # A GGUF file replaces all other files.

    @classmethod
    def find(cls, name: str, revision: str | None = None) -> "Checkpoint":
        """Locate a model. From the hub, fetch its configuration and tokenizer, or its GGUF file."""
        path = Path(name).expanduser()
        if path.is_dir():
            checkpoint = cls(name, path, from_hub=False)
        elif path.is_file():
            return cls._open_gguf(name, path)
        elif path.exists() or name.startswith(("/", ".", "~")) or _is_missing_file(name):
            raise SetupError(f"Unknown model {name!r}: it is not a folder or a GGUF file.")
        elif ":" in name:
            repository, _, quant = name.partition(":")
            return cls._open_gguf(name, hub.fetch_gguf(repository, quant, revision))
        else:
            checkpoint = cls(name, hub.fetch_small_files(name, revision), from_hub=True)
        if checkpoint.has("adapter_config.json"):  # transformers would apply that adapter.
            raise SetupError(
                f"{name!r} has an adapter_config.json. Serve the base model from a folder "
                "without that file, and give the adapter to --lora-modules."
            )
        if not checkpoint.has("config.json"):
            way = "as REPO:QUANT, such as REPO:Q4_K_M" if checkpoint.from_hub else "itself"
            raise SetupError(
                f"{name!r} is not a model: it has no config.json. Name a GGUF file {way}."
            )
        return checkpoint

    @classmethod
    def _open_gguf(cls, name: str, path: Path) -> "Checkpoint":
        return cls(name, path.parent, from_hub=False, gguf=GgufFile.open(path))

    @property
    def path(self) -> Path:
        """The path by which `find` gets this checkpoint again, without the hub."""
        return (self.gguf.path if self.gguf else self.folder).absolute()

    def has(self, file: str) -> bool:
        return (self.folder / file).is_file()

    def read_json(self, file: str) -> dict[str, Any]:
        """The object in one of the model's files; empty if there is no such file."""
        if self.gguf:
            return self._describe_gguf(self.gguf, file)
        try:
            content = json.loads((self.folder / file).read_bytes(), object_hook=_untag_float)
        except FileNotFoundError:
            return {}
        except (OSError, ValueError) as error:
            raise SetupError(f"Cannot read {file} of {self.name}: {error}.") from error
        if not isinstance(content, dict):
            raise SetupError(f"Cannot read {file} of {self.name}: it is not a JSON object.")
        return content

    @property
    def is_quantized(self) -> bool:
        if self.gguf:
            return self.gguf.is_quantized
        return read_scheme(self.read_json("config.json")).method is not None

    @property
    def has_weights(self) -> bool:
        return bool(self.gguf) or all(map(self.has, self._weight_names()))

    def weight_files(self) -> list[Path]:
        """The safetensors files, which are downloaded where they are missing."""
        if self.gguf:
            return []
        if self.from_hub and not self.has_weights:
            # The hub may have a whole file, which makes the shards of an index needless.
            with suppress(SetupError):  # The next call reports any problem, for the right files.
                hub.fetch_weights(self.name, self.folder, [self._main_file()])
            hub.fetch_weights(self.name, self.folder, self._weight_names())
        names = self._weight_names()
        for name in names:
            if not self.has(name):
                raise SetupError(f"{self.name} has no {name}; Baton reads safetensors and GGUF.")
        return [self.folder / name for name in names]

    def pickled_weights(self) -> Path | None:
        """The first EAGLE-3 drafters were published only in torch's own format."""
        for file in (_WEIGHTS, _PICKLED):
            if self.from_hub and not (self.has_weights or self.has(_PICKLED)):
                hub.fetch_weights(self.name, self.folder, [file])
        return self.folder / _PICKLED if self.has(_PICKLED) and not self.has_weights else None

    def _describe_gguf(self, gguf: GgufFile, file: str) -> dict[str, Any]:
        """The content of a JSON file such as config.json, derived from the GGUF file's metadata."""
        from baton.model.formats.gguf import config, tokenizer  # They import transformers.

        try:
            match file:
                case "config.json":
                    return config.make_config(gguf)
                case "generation_config.json":
                    eos_ids = {"eos_token_id": tokenizer.find_eos_ids(gguf)}
                    return config.make_sampling_defaults(gguf) | eos_ids
                case "tokenizer.json":
                    return {"model": {"vocab": tokenizer.find_plain_tokens(gguf)}}
        except SetupError as error:
            raise SetupError(f"Cannot serve {self.name}: {error}") from None
        return {}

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


def _is_missing_file(name: str) -> bool:
    return name.lower().endswith(".gguf") and ":" not in name


def _untag_float(value: dict[str, Any]) -> Any:
    """transformers writes infinity as {"__float__": "Infinity"}, since JSON has no such number."""
    return float(str(value["__float__"])) if value.keys() == {"__float__"} else value

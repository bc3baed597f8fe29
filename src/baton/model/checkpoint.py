"""Finds a model's files, in a folder or on the Hugging Face hub."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import errors, snapshot_download
from huggingface_hub.utils.tqdm import disable_progress_bars

from baton.errors import SetupError

_SMALL_FILES = ["*.json", "*.jinja", "*.model", "merges.txt"]
_WEIGHTS = "model.safetensors"
_WEIGHT_INDEX = "model.safetensors.index.json"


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
            with disable_progress_bars():
                checkpoint = cls(name, _download(name, revision, _SMALL_FILES), from_hub=True)
        if not (checkpoint.folder / "config.json").is_file():
            raise SetupError(f"{name!r} is not a model: it has no config.json.")
        return checkpoint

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
        return all((self.folder / name).is_file() for name in self._weight_names())

    def weight_files(self) -> list[Path]:
        """The safetensors files, which are downloaded where they are missing."""
        names = self._weight_names()
        if self.from_hub and not self.has_weights:
            _download(self.name, self.folder.name, names)  # The folder is named for its commit.
        for name in names:
            if not (self.folder / name).is_file():
                raise SetupError(f"{self.name} has no {name}; Baton reads safetensors only.")
        return [self.folder / name for name in names]

    def _weight_names(self) -> list[str]:
        shards = set(self.read_json(_WEIGHT_INDEX).get("weight_map", {}).values())
        return sorted(shards) or [_WEIGHTS]


def _download(name: str, revision: str | None, patterns: list[str]) -> Path:
    try:
        return Path(snapshot_download(name, revision=revision, allow_patterns=patterns))
    except errors.GatedRepoError as error:
        problem = f"{name} is gated: accept its terms on the hub and set HF_TOKEN."
        raise SetupError(problem) from error
    except errors.RevisionNotFoundError as error:
        raise SetupError(f"{name} has no revision {revision!r}.") from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        problem = f"Unknown model {name!r}: it is neither a folder nor on the Hugging Face hub."
        raise SetupError(problem) from error
    except Exception as error:  # The hub's HTTP client has its own family of errors.
        cause = str(error).strip().partition("\n")[0]
        problem = f"Cannot get model {name!r}: it is not a folder, and the hub failed: {cause}"
        raise SetupError(problem) from error

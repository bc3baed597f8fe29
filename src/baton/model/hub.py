"""Downloads a model's files from the Hugging Face hub, or finds them in its cache."""

import glob
import logging
import re
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from fnmatch import fnmatchcase
from pathlib import Path

from huggingface_hub import (
    HfApi,
    errors,
    hf_hub_download,
    snapshot_download,
    try_to_load_from_cache,
)
from huggingface_hub.utils.tqdm import disable_progress_bars

from baton.errors import SetupError
from baton.model.formats.gguf.file import SPLIT_NAME

log = logging.getLogger(__name__)

_NUM_DOWNLOADS = 8

# A pattern such as *.json would also match files that nothing reads, like original/params.json.
_SMALL_FILES = [
    "config.json",
    "generation_config.json",
    "adapter_config.json",
    "*.safetensors.index.json",
    "tokenizer*.json",
    "tokenizer.model",
    "tiktoken.model",
    "tekken.json",
    "vocab.json",
    "merges.txt",
    "added_tokens.json",
    "special_tokens_map.json",
    "chat_template.*",
    "additional_chat_templates/*.jinja",
]


def fetch_small_files(name: str, revision: str | None) -> Path:
    """Returns the cache's folder for the model, with its configuration and tokenizer in it."""
    with _explain_errors(name, revision), disable_progress_bars():
        try:
            return _download(name, revision, _SMALL_FILES)
        except errors.LocalEntryNotFoundError:
            # A cache that transformers filled has only one of a tokenizer's several formats.
            config = try_to_load_from_cache(name, "config.json", revision=revision)
            if not isinstance(config, str):
                raise
            log.warning(
                f"The hub cannot be reached, so {name} comes from the cache, which lacks some of "
                "its configuration or tokenizer files."
            )
            return Path(config).parent


def fetch_weights(name: str, folder: Path, files: list[str]) -> None:
    """Adds to `folder` those of `files` that the model has on the hub."""
    commit = folder.name
    with _explain_errors(name, commit):
        try:
            _download_each(name, commit, files)
        except errors.LocalEntryNotFoundError as error:
            missing = ", ".join(file for file in files if not (folder / file).is_file())
            problem = f"The cache of {name} has no {missing}, and the hub cannot be reached."
            raise SetupError(problem) from error


def fetch_gguf(name: str, quant: str, revision: str | None) -> Path:
    """The model's file whose name ends in `quant`, or the first part if that file is split."""
    with _explain_errors(name, revision):
        try:
            files = HfApi().list_repo_files(name, revision=revision)
        except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError):
            raise
        except Exception as error:  # The hub cannot be reached, which its cache may make up for.
            try:
                cached = snapshot_download(
                    name, revision=revision, allow_patterns=[], local_files_only=True
                )
            except errors.LocalEntryNotFoundError:
                raise error from None
            files = [str(path.relative_to(cached)) for path in Path(cached).rglob("*")]
            return Path(cached, _choose_gguf(f"The cache of {name}", files, quant)[0])
        parts = _choose_gguf(name, files, quant)
        return _download(name, revision, list(map(glob.escape, parts))) / parts[0]


def _download(name: str, revision: str | None, patterns: list[str]) -> Path:
    """Returns the cache's folder for the revision, with the files that match in it.

    `snapshot_download` alone needs a listing of the commit's tree, which not every mirror has.
    """
    api = HfApi()
    try:
        commit = api.resolve_revision(name, revision=revision)
        listed = [file.rfilename for file in api.model_info(name, revision=commit).siblings or ()]
    except Exception:  # `snapshot_download` then makes do with the cache, or gives the cause.
        return Path(snapshot_download(name, revision=revision, allow_patterns=patterns))
    wanted = (file for file in listed if any(fnmatchcase(file, own) for own in patterns))
    _download_each(name, commit.resolved, wanted)
    return Path(snapshot_download(name, revision=commit.resolved, allow_patterns=patterns))


def _download_each(name: str, commit: str, files: Iterable[str]) -> None:
    def download(file: str) -> None:
        with suppress(errors.RemoteEntryNotFoundError):
            hf_hub_download(name, file, revision=commit)

    with ThreadPoolExecutor(_NUM_DOWNLOADS) as threads:
        list(threads.map(download, files))


def _choose_gguf(owner: str, files: list[str], quant: str) -> list[str]:
    """`quant` may also be a file's whole name. Vision towers are files with mmproj in the name."""
    models: dict[str, list[str]] = {}
    for file in sorted(files):
        if file.lower().endswith(".gguf") and "mmproj" not in file:
            models.setdefault(SPLIT_NAME.sub(r"\1\4", file), []).append(file)
    quant = SPLIT_NAME.sub(r"\1\4", quant)
    ending = rf"(^|[-./_]){re.escape(quant.removesuffix('.gguf'))}\.gguf$"
    found = [model for model in models if re.search(ending, model, re.IGNORECASE)]
    found = [quant] if quant in models else found
    if len(found) != 1:
        count, listed = (
            "several GGUF files" if found else "no GGUF file",
            ", ".join(found or models),
        )
        choices = f" Name one of these after the colon: {listed}." if listed else ""
        raise SetupError(f"{owner} has {count} for {quant!r}.{choices}")
    return found if found[0] in files else models[found[0]]  # A model may be there whole and split.


@contextmanager
def _explain_errors(name: str, revision: str | None) -> Iterator[None]:
    try:
        yield
    except SetupError:
        raise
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

"""A worker's versions of the weights: which to start with, and whether another could replace it."""

import logging
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import xxhash

from baton.api.sampling import fill_defaults, read_defaults
from baton.core.protocol.events import CheckWeights, WeightsChecked
from baton.core.protocol.facts import Version
from baton.errors import SetupError
from baton.model.checkpoint import Checkpoint
from baton.model.copies import Copies
from baton.model.spec import ModelSpec
from baton.model.tokenizer import Tokenizer
from baton.model.weights import Weights
from baton.runner import weight_cache
from baton.runner.load import open_model
from baton.runner.preflight import check_model
from baton.settings import Settings
from baton.system import return_free_memory

log = logging.getLogger(__name__)

_RESTART = "To serve another model, restart the server."


def find_checkpoint(settings: Settings, copies: Copies, wanted: Version | None) -> Checkpoint:
    """The copy of the wanted version, or else its files. With none wanted, the worker's MODEL."""
    if wanted is None:
        return Checkpoint.find(settings.model, settings.revision)
    if path := copies.find(wanted.digest):
        with suppress(OSError):  # Another worker may have just deleted the copy.
            copies.hold("running", path)
            return Checkpoint.find(str(path))
    return Checkpoint.find(wanted.path)


def open_copies(settings: Settings) -> Copies:
    """Under Ray, a worker's other ranks may be on nodes that cannot read its copies."""
    is_spread = settings.distributed_executor_backend == "ray" and settings.num_ranks > 1
    try:
        folder = weight_cache.find_folder(settings.weight_cache_dir) / "checkpoints"
    except OSError:
        return Copies(Path(), 0)
    return Copies(folder.resolve(), 0 if is_spread else settings.checkpoint_cache_size)


class Versions:
    """Checks and copies checkpoints on a thread of its own, while the steps go on."""

    def __init__(
        self, settings: Settings, copies: Copies, checkpoint: Checkpoint, tokenizer: Tokenizer
    ) -> None:
        self._settings = settings
        self._copies = copies
        self._checkpoint = checkpoint
        self._tokenizer = tokenizer
        self._spec, weights = self._open(checkpoint)
        self._shapes = weights.shapes
        self._sampling = _read_sampling(checkpoint)
        self._thread = ThreadPoolExecutor(1, "weights")

    def name_running(self, weights_digest: str, wanted: Version | None) -> Version:
        """The version that the worker has loaded. A copy of it is made in the background."""
        path = wanted.path if wanted else str(self._checkpoint.path)
        version = Version(self._digest(weights_digest), path)
        is_copy = self._copies.find(version.digest) == self._checkpoint.path
        if self._copies.wants(self._checkpoint) and not is_copy:
            self._thread.submit(self._copy_running, version)
        return version

    def check(self, order: CheckWeights) -> Future[WeightsChecked]:
        return self._thread.submit(self._answer, order)

    def close(self) -> None:
        self._thread.submit(self._copies.close)
        self._thread.shutdown(wait=False)

    def _copy_running(self, version: Version) -> None:
        try:
            path = self._copies.make(self._checkpoint)
            if self._copies.find(version.digest) != path:
                _, weights = self._open(Checkpoint.find(str(path)))
                if self._digest(weights.digest_whole()) != version.digest:
                    raise SetupError("its files have changed since they were loaded")
                self._copies.label(path, version.digest)
            self._copies.hold("running", path)
            log.debug(f"A copy of the weights {version.name} is in {path}.")
        except (OSError, SetupError) as error:
            _warn_of_no_copy(self._checkpoint, error)

    def _answer(self, order: CheckWeights) -> WeightsChecked:
        try:
            if order.digest and (path := self._copies.find(order.digest)):
                self._copies.hold("newest", path)
                return WeightsChecked(order.id, Version(order.digest, order.path))
            version = self._read(order.path)
            if order.digest not in (None, version.digest):
                raise SetupError(f"The files in {order.path} have changed, and it has no copy.")
            return WeightsChecked(order.id, version)
        except (SetupError, OSError, ValueError, MemoryError) as error:
            return WeightsChecked(order.id, None, str(error))
        except Exception as error:  # No checkpoint may stop a worker that is serving.
            log.exception(f"Internal error while checking {order.path}")
            return WeightsChecked(order.id, None, f"Checking them has raised {error!r}.")
        finally:
            return_free_memory()

    def _read(self, name: str) -> Version:
        """The tensors are read from the copy, which nobody can truncate under a mapping."""
        source, path = Checkpoint.find(name), None
        weights = self._compare(source)
        if self._copies.wants(source):
            try:
                path = self._copies.make(source)
                _, weights = self._open(Checkpoint.find(str(path)))
            except OSError as error:
                _warn_of_no_copy(source, error)
        weights.check_finite()
        version = Version(self._digest(weights.digest_whole()), name)
        if path:
            self._copies.label(path, version.digest)
        return version

    def _compare(self, checkpoint: Checkpoint) -> Weights:
        """Only the tensors' values may differ, because the gateways keep all the rest."""
        spec, weights = self._open(checkpoint)
        if _outline(spec) != _outline(self._spec):
            raise SetupError(f"The config of {checkpoint.name} is another model's. {_RESTART}")
        for name in sorted(self._shapes.keys() | weights.shapes.keys()):
            ours, theirs = (own.get(name, "missing") for own in (self._shapes, weights.shapes))
            if ours != theirs:
                raise SetupError(
                    f"The tensor {name!r:.200} is {theirs} in {checkpoint.name}, and {ours} in "
                    "the weights that are being served."
                )
        tokenizer, own = Tokenizer(checkpoint, spec.vocab_size), self._tokenizer
        has_own_template = self._settings.chat_template is not None
        template = (own if has_own_template else tokenizer).pretrained.chat_template
        has_own_defaults = self._settings.generation_config != "auto"
        for what, is_same in {
            "tokenizer": tokenizer.digest == own.digest,
            "set of EOS tokens": tokenizer.eos_ids == own.eos_ids,
            "chat template": template == own.pretrained.chat_template,
            "set of sampling defaults": has_own_defaults
            or _read_sampling(checkpoint) == self._sampling,
        }.items():
            if not is_same:
                raise SetupError(f"{checkpoint.name} has another {what}. {_RESTART}")
        return weights

    def _open(self, checkpoint: Checkpoint) -> tuple[ModelSpec, Weights]:
        return open_model(self._settings, checkpoint, check_model(self._settings, checkpoint))

    def _digest(self, weights_digest: str) -> str:
        """Equal tensors under another config or tokenizer are another version."""
        parts = weights_digest, _outline(self._spec), self._tokenizer.digest
        return xxhash.xxh3_128_hexdigest(repr(parts).encode())


def _outline(spec: ModelSpec) -> tuple[object, ...]:
    return spec.fingerprint, spec.max_positions


def _read_sampling(checkpoint: Checkpoint) -> dict[str, float]:
    return fill_defaults(read_defaults("auto", checkpoint))


def _warn_of_no_copy(checkpoint: Checkpoint, error: Exception) -> None:
    log.warning(
        f"There is no copy of {checkpoint.name}, since {str(error).rstrip('.')}. If its files "
        "change, a worker that restarts cannot keep these weights."
    )

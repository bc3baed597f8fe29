"""The families of models. Each is one module here, named after its config's `model_type`."""

import pkgutil
from importlib import import_module
from typing import Protocol

from baton.model.builders import Config
from baton.model.spec import ModelSpec

NAMES = sorted(module.name for module in pkgutil.iter_modules(__path__))


class Family(Protocol):
    """A family may also have `OPTIONS` and `CONFIG_TYPE`, which `config.py` reads."""

    ARCHITECTURES: tuple[str, ...]  # the classes that config.json may name

    def describe(self, config: Config) -> ModelSpec: ...


def find(model_type: object) -> Family | None:
    return import_module(f"{__name__}.{model_type}") if model_type in NAMES else None

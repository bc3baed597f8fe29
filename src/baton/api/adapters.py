"""The LoRA adapters that clients can name as their model."""

from baton.api.errors import ApiError
from baton.core.protocol.facts import NamedAdapter
from baton.core.protocol.step import Adapter
from baton.errors import SetupError
from baton.model.spec import ModelSpec
from baton.system import absolute_path


class Adapters:
    """Each request carries its adapter's path and digest, so workers keep no list of adapters.

    An accepted request therefore finishes with its adapter, even if that is unloaded meanwhile.
    """

    def __init__(self, base_names: list[str], spec: ModelSpec, paths: dict[str, str]) -> None:
        # Other threads read this dict, so it is replaced and never mutated.
        self.by_name: dict[str, Adapter] = {}
        self._base_names = base_names
        self._spec = spec
        for name, path in paths.items():
            try:
                self.by_name[name] = self.read(name, path)
            except ApiError as error:
                raise SetupError(f"Cannot load {name} in --lora-modules. {error}") from error

    def read(self, name: str, path: str) -> Adapter:
        """Reads and checks the whole adapter, so it must run off the event loop."""
        from baton.model.adapters import AdapterFiles  # Without adapters, a gateway needs no torch.

        try:
            path = absolute_path(path)
            files = AdapterFiles.read(path)
            files.factors(self._spec)
        except (SetupError, ValueError) as error:
            raise ApiError(400, str(error), param="lora_path") from error
        if name in self._base_names:
            raise refuse_taken(name)
        return Adapter(name, path, files.digest)

    def follow(self, named: NamedAdapter) -> None:
        """Applies an operator's load or unload, which overrides --lora-modules."""
        others = {name: own for name, own in self.by_name.items() if name != named.name}
        self.by_name = others | ({named.name: named.adapter} if named.adapter else {})

    def find(self, name: str | None) -> Adapter | None:
        """The adapter that a request names as its model, or None for the base model."""
        if not name or name in self._base_names:
            return None
        if adapter := self.by_name.get(name):
            return adapter
        known = ", ".join(map(repr, [*self._base_names, *self.by_name]))
        problem = f"The model {name!r:.200} does not exist; this server has {known}."
        raise ApiError(404, problem, param="model", code="model_not_found")


def refuse_taken(name: str) -> ApiError:
    return ApiError(400, f"There is a model called {name!r} already.", param="lora_name")

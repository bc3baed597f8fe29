"""What a worker is told when it restarts, and how it asks to be restarted with new weights."""

from msgspec import Struct

from baton.core.protocol.facts import Version
from baton.core.protocol.messages import Role, Update
from baton.errors import SetupError


class Start(Struct, frozen=True):
    version: Version | None = None  # None loads whatever MODEL names.
    is_exact: bool = False  # The start fails if the files hold other weights by now.
    failed: Update | None = None  # the update that could not be loaded just before


FIRST_START = Start()


class Reloading(SetupError):
    """The worker has drained for new weights, and whoever runs it should start it again."""

    def __init__(self, id: str, role: Role, update: Update, former: Version) -> None:
        super().__init__(f"{id} has stopped in order to load the weights {update.version.name}.")
        self.role = role
        self.update = update
        self.former = former

"""The error that reaches an operator as one line."""


class SetupError(Exception):
    """Baton cannot start as configured. The message says what to change."""


class Unsupported(SetupError):
    """A model has an option that Baton does not implement."""

    def __init__(self, option: str) -> None:
        super().__init__(f"{option} is not supported.")

"""The error that reaches an operator as one line."""


class SetupError(Exception):
    """Baton cannot start as configured. The message says what to change."""

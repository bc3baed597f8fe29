"""One typed definition of every setting, and the sources that fill it."""

from baton.settings.definition import Settings

__all__ = ["Settings"]

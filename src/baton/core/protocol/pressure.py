"""How hard a worker is pressed, as its heartbeats tell the gateways that balance the roles."""

from msgspec import Struct


class Pressure(Struct, frozen=True, kw_only=True):
    pass

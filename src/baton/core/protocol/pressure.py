"""A worker's load, which its heartbeats report to the gateways for `--auto-balance`."""

from msgspec import Struct


class Demand(Struct, frozen=True, array_like=True):
    """The capacity that each role's work takes, in workers. It adds up over a cluster.

    A worker reports both kinds whatever its role, so a switch does not change the sums.
    """

    prefill: float = 0.0  # prompts that are long enough for a handoff
    decode: float = 0.0  # streams, and the other prompts
    prompt_tokens: float = 0.0  # the KV of the prompts under way, which decode must have room for


class Pressure(Struct, frozen=True, kw_only=True):
    window_s: float  # Every time that the balancer waits for is a multiple of this.
    recent: Demand = Demand()  # averaged over about one window
    lasting: Demand = Demand()  # averaged over several
    num_waiting: float = 0.0  # the queue's length: the lower of now and the recent average
    role_age_s: float | None = None  # the time since its role changed; None if it never has

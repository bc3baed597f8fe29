"""The options of kernels that are plain numbers, so that a model's spec can hold them."""

import math
from dataclasses import dataclass
from enum import IntEnum


@dataclass(frozen=True)
class Activation:
    """g * sigmoid(g * (alpha + beta * g^2)) * (u + offset), for a gate g and an up projection u.

    Before that, g is clipped to at most `limit`, and u to between -limit and limit. An MLP without
    a gate has one projection, which serves as both.
    """

    alpha: float = 1.0
    beta: float = 0.0
    offset: float = 0.0
    limit: float = math.inf
    is_gated: bool = True


SILU = Activation()
# (1 + tanh(z)) / 2 equals sigmoid(2z), which gives GELU's tanh approximation this form too.
GELU_TANH = Activation(alpha=math.sqrt(8 / math.pi), beta=0.044715 * math.sqrt(8 / math.pi))
RELU_SQUARED = Activation(alpha=1e30, is_gated=False)  # So steep a sigmoid is a step.


class Scoring(IntEnum):
    """How a router's logits become scores. The names are those in a config."""

    softmax = 0
    sigmoid = 1
    sqrtsoftplus = 2


@dataclass(frozen=True, kw_only=True)
class Routing:
    """How a router's logits choose experts and weigh them.

    The `top_k` experts with the highest scores are chosen, the lower index among equals, and their
    scores are their weights.
    A softmax over the chosen logits alone is the same as a softmax with `renormalize`.
    """

    top_k: int
    scoring: Scoring = Scoring.softmax
    renormalize: bool = True  # The weights of a token are made to add up to one.
    scale: float = 1.0  # Then they are multiplied by this.
    # Experts form groups of equal size, and are chosen only from the `top_groups` groups whose two
    # best scores have the largest sum.
    num_groups: int = 1
    top_groups: int = 1

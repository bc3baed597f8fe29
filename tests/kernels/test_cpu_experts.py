"""The C kernels' router and grouped experts."""

import pytest
import torch

from baton.kernels.cpu import CpuKernels, instruction_sets
from baton.kernels.options import SILU, Activation, Routing, Scoring
from baton.kernels.reference import ReferenceKernels

REFERENCE = ReferenceKernels(torch.device("cpu"), torch.float32)
ROUTINGS = [
    Routing(top_k=1),
    Routing(top_k=36),
    Routing(top_k=4, renormalize=False),
    Routing(top_k=6, scoring=Scoring.sqrtsoftplus),
    Routing(top_k=8, scoring=Scoring.sigmoid),
    Routing(
        top_k=5, scoring=Scoring.sigmoid, renormalize=False, scale=2.5, num_groups=6, top_groups=2
    ),
]


@pytest.fixture(params=instruction_sets())
def kernels(request):
    torch.set_num_threads(1)  # Torch's threads spin: on a busy machine that costs minutes.
    torch.manual_seed(0)
    return CpuKernels(3, request.param)


def random_experts(count, hidden, width, dtype=torch.bfloat16):
    shapes = [(width, hidden), (width, hidden), (hidden, width), (2 * width,), (hidden,)]
    return [[(torch.randn(s) / s[-1] ** 0.5).to(dtype) for s in shapes] for _ in range(count)]


def pack(kernels, experts):
    return kernels.pack_experts(
        [(kernels.pack_gated(g, u, bias), kernels.pack(d, last)) for g, u, d, bias, last in experts]
    )


def mix(kernels, experts, x, logits, top_k, activation=SILU):
    ids, weights = kernels.route(logits, Routing(top_k=top_k), None)
    return kernels.mix_experts(x, pack(kernels, experts), activation, ids, weights).clone()


@pytest.mark.parametrize("has_bias", [False, True])
@pytest.mark.parametrize("routing", ROUTINGS)
def test_routing_matches_the_reference(kernels, routing, has_bias):
    logits, bias = 2 * torch.randn(50, 36), 0.2 * torch.randn(36) if has_bias else None
    logits[::5] = logits[::5].round()  # Among equals, the lower index wins.
    (ids, weights), expected = (k.route(logits, routing, bias) for k in (kernels, REFERENCE))
    assert torch.equal(ids, expected[0].int())
    torch.testing.assert_close(weights, expected[1])


@pytest.mark.parametrize("routing", ROUTINGS)
@pytest.mark.parametrize("poison", [torch.nan, torch.inf, -torch.inf])
def test_logits_that_are_not_finite_still_choose_experts_that_exist(kernels, routing, poison):
    logits = torch.randn(3, 36)
    logits[0], logits[1, 7] = poison, poison
    ids, weights = kernels.route(logits, routing, None)
    assert ids.min() >= 0 and ids.max() < 36
    assert torch.equal(weights[2:], kernels.route(logits[2:], routing, None)[1])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize(
    ("num_rows", "count", "top_k", "hidden", "width"),
    [(1, 1, 1, 1, 1), (1, 9, 3, 33, 15), (7, 40, 2, 64, 104), (230, 3, 2, 1027, 19)],
)
def test_experts_match_the_reference(kernels, dtype, num_rows, count, top_k, hidden, width):
    experts, activation = random_experts(count, hidden, width, dtype), Activation(1.7, 0, 1, 0.9)
    inputs = experts, torch.randn(num_rows, hidden), torch.randn(num_rows, count), top_k, activation
    torch.testing.assert_close(mix(kernels, *inputs), mix(REFERENCE, *inputs))


def test_a_row_has_the_same_bits_in_any_batch_on_any_number_of_threads(kernels):
    experts, x, logits = random_experts(6, 1027, 37), torch.randn(150, 1027), torch.randn(150, 6)
    whole = mix(kernels, experts, x, logits, 3)
    for size in [1, 2, 3, 9, 17, 49, 120]:
        other = CpuKernels(1 + size % 4, kernels.name.removeprefix("cpu-"))
        rows = torch.randperm(150)[:size]
        assert torch.equal(mix(other, experts, x[rows], logits[rows], 3), whole[rows])


def test_an_expert_that_a_row_did_not_choose_plays_no_part_in_it(kernels):
    experts, x, logits = random_experts(4, 20, 12), torch.randn(30, 20), torch.randn(30, 4)
    experts[2][0].fill_(torch.nan)
    has_chosen = (logits.topk(2).indices == 2).any(dim=1)
    assert torch.equal(mix(kernels, experts, x, logits, 2).isnan().any(dim=1), has_chosen)


def test_experts_and_choices_that_do_not_fit_are_refused(kernels):
    with pytest.raises(ValueError, match="expert 1 do not fit"):
        pack(kernels, random_experts(1, 8, 4) + random_experts(1, 8, 5))
    with pytest.raises(ValueError, match="no experts"):
        pack(kernels, [])
    experts, x = pack(kernels, random_experts(2, 8, 4)), torch.ones(1, 8)
    for id in (-1, 2):
        with pytest.raises(ValueError, match=f"no expert {id}"):
            kernels.mix_experts(x, experts, SILU, torch.tensor([[id]]).int(), torch.ones(1, 1))
    for routing in (
        Routing(top_k=9),
        Routing(top_k=1, num_groups=3),
        Routing(top_k=5, num_groups=2),
    ):
        with pytest.raises(ValueError, match="Cannot choose"):
            kernels.route(x, routing, None)

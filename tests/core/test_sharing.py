"""How much of the shared cores a step claims."""

import pytest
from msgspec.structs import replace

from baton.core.engine.sharing import weigh_streams
from baton.core.protocol.events import Launch
from tests.scripted import LIMITS, Script, prompt, worker


@pytest.mark.parametrize(("num_prompts", "weight"), [(1, 2), (4, 1), (16, 3 / 7)])
def test_four_streams_yield_to_more_prompts_until_their_gaps_reach_the_limit(num_prompts, weight):
    limits = replace(LIMITS, num_sharing=2)
    assert weigh_streams(limits, 4 / num_prompts, 0.03, 0.1) == pytest.approx(weight)


def test_streams_claim_more_where_more_workers_compete():
    assert weigh_streams(replace(LIMITS, num_sharing=4), 0, 0.02, 0.1) == pytest.approx(0.75)


def play(num_prompts, **decode):
    """The weights of the steps of one stream while prompts wait, and those of the prompts."""
    shared = {"num_sharing": 2, "max_inflight_loads": 8, "num_blocks": 400}
    decoder = worker("decode-0", **shared | decode, step_s=0, row_s=0.03)
    script = Script(decoder, worker("prefill-0", step_s=5, **shared))
    stream = script.send(prompt(2), 100)
    script.until(lambda: len(stream.output) > 20)
    for stem in range(num_prompts):
        script.send(prompt(100, stem + 1))
    prompt_steps = script.record("prefill-0", Launch)
    script.until(lambda: len(stream.output) > 25)
    stream_steps = script.record("decode-0", Launch)
    script.until(lambda: len(stream.output) > 30)
    return ({launch.step.core_weight for launch in steps} for steps in (stream_steps, prompt_steps))


@pytest.mark.parametrize(("num_prompts", "weight"), [(0, 2), (1, 1), (2, 0.5), (8, 0.25)])
def test_a_stream_claims_less_as_prompts_queue(num_prompts, weight):
    of_stream, of_prompts = play(num_prompts)
    assert list(of_stream) == pytest.approx([weight] * len(of_stream), rel=0.01)
    assert of_stream and of_prompts == ({1} if num_prompts else set())


def test_with_a_target_a_stream_claims_what_meets_it():
    """The step takes 10 ms on all cores, so it needs half of them to end within 20 ms."""
    of_stream, _ = play(8, target_step_s=0.02 / 0.9, max_num_seqs=1)
    assert min(of_stream) == pytest.approx(1, rel=0.05) == max(of_stream)


def test_a_worker_with_cores_of_its_own_claims_nothing_special():
    of_stream, _ = play(2, num_sharing=1)
    assert of_stream == {1}

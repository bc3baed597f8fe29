"""Reads from a prefill worker's pool: several at once, torn, failed, late and endless."""

import pytest

from baton.core.engine.report import report
from baton.core.engine.sender import MAX_OFFERS
from baton.core.protocol.events import Exit, ReadKV
from baton.core.protocol.messages import Confirmed, Flush, Inspect, Offer, Pause, Taken
from tests.core.test_handoff import handoffs, start_receiving
from tests.scripted import Script, prompt, worker


def over_nixl(**decode):
    workers = worker("decode-0", can_cancel_reads=False, **decode), worker("prefill-0")
    return Script(*workers, faulty=True)


def state_of(script):
    return report(script.engine("decode-0"), Inspect())


def test_several_chunks_are_in_flight_and_each_but_the_last_ends_with_a_block():
    script = Script(worker("decode-0", copy_s=1), worker("prefill-0", max_num_batched_tokens=7))
    offers = script.record("prefill-0", Offer)
    client = script.send(prompt(60))
    script.until(lambda: len(script["decode-0"].reader.reads) == MAX_OFFERS)
    most = 0
    while not client.outcome:
        most = max(most, len(script.engine("decode-0").reads.by_id))
        script.world.run(0.01)
    assert most == MAX_OFFERS
    assert [offer.end for offer in offers] == [*range(4, 60, 4), 59]


def test_kv_counts_only_after_its_confirmation():
    script = Script(worker("decode-0"), worker("prefill-0"), faulty=True)
    taken, confirmed = script.record("decode-0", Taken), script.record("prefill-0", Confirmed)
    client = script.send(prompt(9))
    script.until(lambda: taken)
    request = script.request("decode-0", client)
    assert (request.num_computed, confirmed) == (0, [])
    assert not script.engine("decode-0").cache.pool.block_of
    script.until(lambda: request.num_computed)
    assert request.num_computed == confirmed[0].end


def test_a_torn_read_is_never_confirmed_and_changes_no_token():
    script = Script(faulty=True)
    script.troubles.tear()
    client = script.send(prompt(30))
    reads = script.record("decode-0", Taken)
    assert script.finish(client) == ["length"]
    assert reads and handoffs(script) == (0, 1)


def test_a_read_that_fails_keeps_what_was_confirmed_and_the_link():
    script = Script(faulty=True)
    client = start_receiving(script)
    script["decode-0"].reader.num_to_fail = 1
    script.until(lambda: handoffs(script) == (0, 1), 0.1)
    assert script.request("decode-0", client).num_computed >= 16
    assert script.finish(client, script.send(prompt(30, 1))) == ["length", "length"]
    assert handoffs(script) == (1, 1)


def test_a_reader_that_never_answers_keeps_no_memory_on_a_paused_prefill_worker():
    script = over_nixl()
    script["decode-0"].reader.hangs = True
    script.send(prompt(30))
    script.until(lambda: script["decode-0"].reader.reads)
    script.operate(Pause("in_place"), "prefill-0")
    script.until(lambda: not script.engine("prefill-0").cache.pool.held, 0.1)


def test_a_read_that_can_be_cancelled_is_never_stranded():
    script = Script(faulty=True)
    client = start_receiving(script)
    script["decode-0"].reader.hangs = True
    script.until(lambda: handoffs(script) == (0, 1), 4.1)
    assert any("a read of its KV has not ended in 4 s" in text for _, text in script.logs)
    script.until(lambda: not script.engine("decode-0").reads.by_id, 0.01)
    assert script.finish(client) == ["length"]


def strand_a_read():
    script = over_nixl()
    client = start_receiving(script)
    reads = script.record("decode-0", ReadKV)
    script["decode-0"].reader.hangs = True
    script.until(lambda: handoffs(script) == (0, 1), 4.1)
    return script, client, {block for read in reads for block in read.blocks.all}


def test_only_the_blocks_under_an_endless_read_stay_held_and_they_show():
    script, client, blocks = strand_a_read()
    assert script.request("decode-0", client).num_computed >= 16
    assert script.finish(client) == ["length"]
    state, engine = state_of(script), script.engine("decode-0")
    assert set(engine.cache.pool.held) == blocks
    assert (state.num_stranded_transfers, state.num_held_seats) == (1, 0)
    assert state.num_stranded_bytes == len(blocks) * 4 * engine.kv_bytes_per_token
    script["decode-0"].reader.release()
    script.until(lambda: not engine.cache.pool.held, 0.1)
    assert state_of(script).num_stranded_transfers == 0


def land_a_late_read():
    script, client, _ = strand_a_read()
    script.until(lambda: not script.engine("prefill-0").cache.pool.held)
    script.operate(Flush(), "prefill-0")
    script.until(lambda: script.request("decode-0", client).num_computed >= 60)
    script["decode-0"].reader.release()
    return script.finish(client)


def test_a_read_that_lands_after_its_request_went_on_changes_no_token():
    assert land_a_late_read() == ["length"]


@pytest.mark.parametrize(
    ("limits", "length", "problem"),
    [
        ({"max_inflight_loads": 1}, 9, "2 KV transfers neither end nor can be cancelled"),
        ({"num_blocks": 10}, 30, "A request needs the blocks of KV transfers"),
    ],
    ids=["too many", "too large"],
)
def test_a_worker_that_endless_reads_cripple_exits_and_its_streams_resume(limits, length, problem):
    script = over_nixl(**limits)
    exits = script.record("decode-0", Exit)
    script["decode-0"].reader.hangs = True
    for stem in range(2):
        assert script.finish(script.send(prompt(length, stem))) == ["length"]
        script.world.run(2)
    assert problem in exits[0].problem

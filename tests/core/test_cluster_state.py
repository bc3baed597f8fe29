"""Several gateways agree on pauses, adapters and drains, and follow DNS."""

import pytest

from baton.core.protocol.events import AdapterChanged, Discovered, RemoveWorker, SetAdapter
from baton.core.protocol.facts import MAX_REMOVALS, ClusterState, Entry, NamedAdapter, Stamp
from baton.core.protocol.messages import Continue, Pause
from baton.core.protocol.step import Adapter
from tests.scripted import Script, prompt, worker

PAIR = worker("decode-0"), worker("decode-1")


def start(*workers, **options):
    return Script(*workers, gateways=2, faulty=True, **options)


def relink(script):
    for gateway in script.cluster.gateways:
        for end in list(gateway.ends.values()):
            script.cluster.network.reset(end)
    script.world.run(1)


def replace_gateway(script, index):
    script.cluster.gateways[index].kill()
    script.cluster.replace_gateway(index)


def paused(script):
    return [name for name, own in script.cluster.workers.items() if own.engine.is_paused]


def test_a_pause_that_another_gateway_has_lifted_stays_lifted():
    script = start()
    script.operate(Pause("in_place"), gateway=0)
    script.world.run(0.1)
    assert paused(script) == ["decode-0", "prefill-0"]
    script.operate(Continue(), gateway=1)
    script.world.run(0.1)
    script["decode-0"].kill()
    script.world.run(3)
    relink(script)
    assert paused(script) == []
    assert script.finish(script.send(prompt(20))) == ["length"]


def test_a_pause_outlasts_its_gateway_and_each_worker():
    script = start()
    script.operate(Pause("in_place"), gateway=0)
    script.world.run(0.1)
    replace_gateway(script, 0)
    for name in script.cluster.workers:
        script[name].kill()
    script.world.run(4)
    assert paused(script) == ["decode-0", "prefill-0"]
    assert [(r.problem, r.is_ready) for r in script.cluster.routers] == [
        ("Generation is paused.", True)
    ] * 2


def test_a_relink_undoes_neither_a_workers_own_pause_nor_its_exemption():
    script = start()
    script.operate(Continue())
    script.operate(Pause("in_place"), "prefill-0")
    script.world.run(0.1)
    relink(script)
    assert paused(script) == ["prefill-0"]
    script.operate(Pause("in_place"))
    script.operate(Continue(), "prefill-0")
    script.world.run(0.1)
    relink(script)
    assert paused(script) == ["decode-0"]


@pytest.mark.parametrize("is_new", [True, False])
def test_a_gateway_that_has_not_heard_of_a_pause_can_still_lift_it(is_new):
    script = start()
    other = script.cluster.gateways[1]
    other.freeze()
    if not is_new:
        script.operate(Continue(), gateway=1)  # It handles this first when it thaws.
    for command in (Pause("in_place"), Continue(), Pause("in_place")):
        script.operate(command)
    script.world.run(0.1)
    if is_new:
        replace_gateway(script, 1)
        script.operate(Continue(), gateway=1)
    other.thaw()
    script.world.run(0.1)
    assert paused(script) == []


def test_a_new_gateway_learns_of_the_adapters():
    script = start()
    loaded, unloaded = NamedAdapter("a", Adapter("a", "", "1")), NamedAdapter("b", None)
    script.gateway.feed(SetAdapter(loaded))
    script.gateway.feed(SetAdapter(NamedAdapter("b", Adapter("b", "", "2"))))
    script.world.run(0.1)
    script.cluster.gateways[1].feed(SetAdapter(unloaded))
    script.world.run(0.1)
    replace_gateway(script, 0)
    changes = script.record("gateway-0", AdapterChanged)
    script.world.run(0.1)
    assert [change.named for change in changes] == [loaded, unloaded]


def test_the_state_does_not_grow_with_the_adapters_that_were_unloaded():
    state, kept = ClusterState(), NamedAdapter("kept", Adapter("kept", "", "1"))
    state.merge([Entry(Stamp(1), kept)])
    removals = [Entry(Stamp(n), NamedAdapter(str(n), None)) for n in range(2, 2 * MAX_REMOVALS)]
    state.merge(removals)
    assert state.facts(NamedAdapter) == [kept, *(e.fact for e in removals[-MAX_REMOVALS:])]
    assert state.merge(removals) == [], "a forgotten removal must not go round for ever"


def test_a_drain_and_its_undoing_hold_on_every_gateway():
    script = start(*PAIR, supervised=False)
    script.gateway.feed(RemoveWorker("decode-1"))
    script.world.run(0.1)
    replace_gateway(script, 1)
    script.world.run(0.1)
    assert [list(router.workers) for router in script.cluster.routers] == [["decode-0"]] * 2
    script.troubles.bring_back(script.cluster.gateways[1], "decode-1")
    script.world.run(0.1)
    assert [r.workers["decode-1"].status for r in script.cluster.routers] == ["serving"] * 2


def test_all_gateways_list_a_drained_address_again_once_one_uses_its_new_process():
    script = start(*PAIR, supervised=False)
    script.gateway.feed(RemoveWorker("decode-1"))
    script["decode-1"].kill()
    script.world.run(3)
    replace_gateway(script, 1)
    script.world.run(1)
    assert [r.workers["decode-1"].status for r in script.cluster.routers] == ["serving"] * 2


def find_by_dns(script, *names):
    script.gateway.feed(Discovered(dict.fromkeys(names, "decode")))


def only_by_dns():
    script = Script(*PAIR, faulty=True, supervised=False)
    for name in script.cluster.workers:
        script.gateway.feed(RemoveWorker(name, has_moved=True))
    find_by_dns(script, *script.cluster.workers)
    script.world.run(0.1)
    return script, script.gateway.machine.workers


def test_a_worker_that_dns_drops_finishes_its_streams_first():
    script, workers = only_by_dns()
    clients = [script.send(prompt(3, stem), 50) for stem in range(2)]
    find_by_dns(script, "decode-0")
    assert workers["decode-1"].status == "draining"
    assert script.finish(*clients) == ["length"] * 2
    assert (list(workers), script.gateway.machine.streams.num_resumes) == (["decode-0"], 0)


def test_dns_does_not_undo_a_drain_but_a_new_process_at_that_address_serves():
    script, workers = only_by_dns()
    script.gateway.feed(RemoveWorker("decode-1"))
    find_by_dns(script, "decode-0", "decode-1")
    relink(script)
    assert workers["decode-1"].is_drained and not workers["decode-1"].takes_work
    script["decode-1"].kill()
    script.world.run(4)
    assert workers["decode-1"].takes_work

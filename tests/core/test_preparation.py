"""Grammars and adapters are made ready beside the steps, and hold up nobody else."""

import pytest

from baton.core.engine.preparation import MAX_COMPILING
from baton.core.protocol.events import CompileGrammar, DropGrammar, LoadAdapter
from baton.core.protocol.step import Adapter, Sampling
from baton.sim.scenario import BROKEN_ADAPTER
from tests.scripted import Script, prompt, worker

ADAPTER = Adapter("mine", "", "1")


def constrained(script, grammar, max_tokens=4):
    return script.send(prompt(6), max_tokens, sampling=Sampling(grammar=grammar))


@pytest.mark.parametrize("fields", [{"sampling": Sampling(grammar="g")}, {"adapter": ADAPTER}])
def test_others_pass_a_request_that_is_being_prepared_for_longer_than_the_step_timeout(fields):
    script = Script(worker("decode-0", prepare_s=25), step_s=1)
    slow, plain = script.send(prompt(6), **fields), script.send(prompt(6, 1), 20)
    script.until(lambda: plain.outcome, 1)
    assert script.phase("decode-0", slow) == "preparing"
    assert script.request("decode-0", slow).allocation is None
    assert script.finish(slow, plain) == ["length"] * 2


def test_requests_share_one_compile_and_one_load():
    script = Script(worker("decode-0", prepare_s=1))
    jobs = script.record("decode-0", CompileGrammar | LoadAdapter)
    for _ in range(2):
        fields = {"sampling": Sampling(grammar="g"), "adapter": ADAPTER}
        clients = [script.send(prompt(6, stem), **fields) for stem in range(8)]
        assert script.finish(*clients) == ["length"] * 8
    assert jobs == [CompileGrammar("g"), LoadAdapter(0, ADAPTER)]


def test_the_grammars_of_requests_that_have_left_are_not_compiled():
    script = Script(worker("decode-0", prepare_s=5))
    compiles = script.record("decode-0", CompileGrammar)
    clients = [constrained(script, str(index)) for index in range(11)]
    script.world.run(0.1)
    for client in clients:
        script.clients.leave(client)
    script.finish()
    assert len(compiles) == MAX_COMPILING


def test_a_known_grammar_does_not_wait_for_those_that_compile():
    script = Script(worker("decode-0", prepare_s=20))
    script.finish(constrained(script, "known"))
    slow = [constrained(script, str(index)) for index in range(4)]
    known = constrained(script, "known")
    script.until(lambda: known.outcome, 0.5)
    assert script.finish(*slow) == ["length"] * 4


@pytest.mark.parametrize("seed", range(6))  # In some, the requests wait long for a shared prefix.
def test_compiled_grammars_are_bounded_and_none_is_compiled_twice_for_one_request(seed):
    script = Script(worker("decode-0", prepare_s=0.001), seed=seed)
    compiles, drops = (script.record("decode-0", kind) for kind in (CompileGrammar, DropGrammar))
    device, sizes = script["decode-0"].device, []
    script["decode-0"].observers.append(lambda *_: sizes.append(len(device.grammars)))
    script.finish(*[constrained(script, str(index), 10) for index in range(80)])
    assert (len(compiles), len(drops)) == (80, 80 - 16)
    assert max(sizes) < 30


def test_an_adapter_that_cannot_be_loaded_fails_its_requests_and_frees_its_slot():
    script = Script(worker("decode-0", max_loras=1))
    clients = [script.send(prompt(6), adapter=a) for a in (BROKEN_ADAPTER, BROKEN_ADAPTER, ADAPTER)]
    assert script.finish(*clients) == ["error", "error", "length"]
    assert "cannot load the adapter" in clients[0].outcome.message


def test_a_new_grammar_is_compiled_while_requests_for_as_many_as_there_are_seats_keep_coming():
    script = Script(worker("decode-0", max_num_seqs=1, max_inflight_loads=1))
    regulars = [constrained(script, str(index % 2)) for index in range(8)]
    script.world.run(0.1)
    new = constrained(script, "new")
    for index in range(100):
        regulars.append(constrained(script, str(index % 2)))
        script.world.run(0.08)
    assert new.outcome and new.ended_at < regulars[12].ended_at
    script.finish()


def test_a_request_without_an_adapter_passes_one_that_lacks_an_adapter_slot():
    script = Script(worker("decode-0", prepare_s=10, max_loras=1))
    adapted = [script.send(prompt(6), adapter=Adapter("", "", digest)) for digest in "121"]
    plain = script.send(prompt(6, 1))
    script.until(lambda: plain.outcome, 1)
    assert script.finish(*adapted) == ["length"] * 3
    assert adapted[1].ended_at < adapted[2].ended_at, "a loaded adapter cannot keep its slot"


def pass_an_adapter_request():
    """While its adapter loads, a later prompt takes the load slot that the request needs."""
    script = Script(worker("decode-0", max_inflight_loads=1), worker("prefill-0"))
    passed = script.send(prompt(100), adapter=ADAPTER)
    script.until(lambda: script.phase("decode-0", passed))
    later = [script.send(prompt(100, stem)) for stem in range(1, 6)]
    for _ in range(20):
        script.send(prompt(3), 1, adapter=Adapter("other", "", "2"))
        script.world.run(0.1)
    script.finish()
    return passed, later


def test_a_request_that_waits_for_a_load_slot_keeps_its_adapter_loaded():
    passed, later = pass_an_adapter_request()
    assert later[0].ended_at < passed.ended_at < later[1].ended_at


def test_a_grammar_is_compiled_in_the_event_that_admits_the_last_request_before_it():
    script = Script(worker("decode-0", max_num_seqs=1, max_inflight_loads=1))
    first = constrained(script, "a", 20)
    script.until(lambda: first.output)
    second = constrained(script, "b")
    script.until(lambda: script.phase("decode-0", second) == "waiting")
    compiles = script.record("decode-0", CompileGrammar)
    third = constrained(script, "c")
    script.until(lambda: script.phase("decode-0", second) == "running")
    assert compiles == [CompileGrammar("c")]
    assert script.finish(first, second, third) == ["length"] * 3

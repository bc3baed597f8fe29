"""Each test plants a hang that other servers had between data-parallel ranks that share experts."""

from functools import partial

from msgspec.structs import replace

from baton.core.engine.engine import Engine
from baton.core.engine.lockstep import Lockstep
from baton.core.protocol.events import CheckStep
from baton.sim.groups import Groups
from baton.sim.process import WorkerProcess
from tests.sim import seeds

assert_caught = partial(seeds.assert_caught, needs=lambda worker: worker.group)

SAT_OUT = "keeps its group waiting"
STALLED = "hangs|waited .* in vain|needed a timer"


def sit_out(plant, condition):
    """While the condition holds for its engine, a member launches no step for the others."""

    @plant(Engine, "__init__")
    def _(init, engine, *arguments, **options):
        init(engine, *arguments, **options)
        keep_step = engine.lockstep.keep_step
        engine.lockstep.keep_step = lambda: condition(engine) or keep_step()


def test_a_member_without_tokens_that_skips_a_collective_is_caught(plant):
    sit_out(plant, lambda engine: not engine.table)
    assert_caught(SAT_OUT)


def test_empty_steps_that_end_with_the_last_stream_are_caught(plant):
    """The other member may have launched one more step ahead."""

    @plant(Lockstep, "receive")
    def _(receive, lockstep, link, message):
        had_streams = lockstep.others_stream
        receive(lockstep, link, message)
        if had_streams and not lockstep.others_stream:
            lockstep._num_steps = lockstep._in_flight.num_launched

    assert_caught(SAT_OUT)


def test_empty_steps_that_go_on_after_the_load_has_drained_are_caught(plant):
    @plant(Lockstep, "keep_step")
    def _(keep_step, lockstep):
        lockstep._num_steps += 0 < lockstep._num_steps == lockstep._in_flight.num_launched
        keep_step(lockstep)

    assert_caught("ran a step that nobody needed")


def test_a_paused_member_that_misses_a_step_is_caught(plant):
    sit_out(plant, lambda engine: engine.is_paused)
    assert_caught(SAT_OUT, hint=91)


def test_a_group_that_outlives_an_idle_member_is_caught(plant):
    plant(Lockstep, "lose")(lambda lose, self, link: self._in_flight.steps and lose(self, link))
    assert_caught("goes on without a member")


def test_an_aborted_step_that_skips_its_collective_is_caught(plant):
    @plant(Groups, "exchange")
    def _(exchange, groups, worker, step, then):
        return then() if step.id in worker._abandoned else exchange(groups, worker, step, then)

    assert_caught(STALLED, hint=40)


def test_a_stuck_group_that_goes_on_looking_healthy_is_caught(plant):
    @plant(WorkerProcess, "_carry_out")
    def _(carry_out, worker, effect):
        if not isinstance(effect, CheckStep):
            carry_out(worker, effect)

    @plant(Engine, "_heartbeat")
    def _(heartbeat, engine, link):
        beat = heartbeat(engine, link)
        return replace(beat, step_age_s=0) if engine.lockstep.members else beat

    assert_caught(STALLED)


def test_a_member_with_full_seats_that_stalls_the_others_is_caught(plant):
    sit_out(plant, lambda engine: len(engine.table.holders) >= engine.limits.max_num_seqs)
    assert_caught(SAT_OUT)


def test_blaming_a_member_that_only_waits_is_caught(plant):
    plant(Lockstep, "judge_stall")(
        lambda judge, self, id, is_waiting: judge(self, id, is_waiting=False)
    )
    assert_caught("blames no culprit", hint=249)


def test_blaming_a_member_for_a_step_that_has_just_ended_is_caught(plant):
    @plant(Lockstep, "judge_stall")
    def _(judge, lockstep, id, is_waiting):
        judge(lockstep, None, is_waiting=is_waiting)

    assert_caught("blames no culprit", hint=29808)

"""The simulator must be able to fail. Each test plants a fault that another server once had."""

import math

import pytest
from msgspec.structs import replace

from baton.core.engine import batching, kv_cache
from baton.core.engine.adapters import AdapterSlots
from baton.core.engine.admission import Admission
from baton.core.engine.batching import Batcher
from baton.core.engine.blocks import OWNER, BlockPool
from baton.core.engine.costs import StepCosts, Terms
from baton.core.engine.engine import Engine
from baton.core.engine.in_flight import CopyKind, InFlight
from baton.core.engine.kv_cache import KVCache
from baton.core.engine.preparation import Preparation
from baton.core.engine.reads import Reads
from baton.core.engine.receiver import Receiver
from baton.core.engine.request import Request
from baton.core.engine.scheduler import Scheduler
from baton.core.engine.snapshots import Snapshots
from baton.core.protocol import limits
from baton.core.protocol.context import Context
from baton.core.protocol.events import AbandonStep, ReadKV
from baton.core.protocol.messages import Cancel, Finished, Reason
from baton.core.protocol.state import Phase
from baton.core.router import candidates, streams
from baton.core.router.placement import Worker
from baton.core.router.streams import Streams
from baton.sim import cluster
from baton.sim.device import Device
from baton.sim.model import Model
from baton.sim.world import Violation
from tests.core.test_preparation import pass_an_adapter_request
from tests.core.test_reads import land_a_late_read, over_nixl
from tests.scripted import Script, prompt, worker
from tests.sim.seeds import assert_caught


def test_promoting_loaded_requests_past_max_num_seqs_is_caught(plant):
    @plant(Admission, "admit")
    def _(admit, admission):
        for request in list(admission._table.in_phase[Phase.READY]):
            admission._run(request)
        admit(admission)

    assert_caught("running requests exceed the limit")


def test_opening_loads_without_limit_is_caught(monkeypatch):
    monkeypatch.setattr(Admission, "_has_load_slot", True)
    assert_caught("loads in flight exceed the limit")


def test_counting_transferred_kv_as_cached_is_caught(plant):
    @plant(Receiver, "settle")
    def _(settle, receiver, request):
        request.num_cached = request.num_computed
        settle(receiver, request)

    assert_caught("tokens cached, but shares")


def test_leaking_a_half_prefilled_request_on_abort_is_caught(plant, without_audit):
    @plant(Scheduler, "_vacate")
    def _(vacate, scheduler, request, offload):
        if request.phase is Phase.RUNNING and 0 < request.num_scheduled < len(request.tokens):
            request.allocation = None
        vacate(scheduler, request, offload=offload)

    assert_caught(r"idle, .* still has \d+ blocks")


def test_a_request_in_two_containers_is_caught(plant):
    @plant(Admission, "_run")
    def _(run, admission, request):
        run(admission, request)
        if request.num_unscheduled > admission._limits.max_num_batched_tokens:
            admission._table.in_phase[Phase.SENDING].append(request)

    assert_caught("the sending view lists")


def test_an_abort_that_leaves_the_peer_working_is_caught(plant):
    @plant(Context, "send")
    def _(send, context, link, message):
        if not (isinstance(message, Cancel) and link.startswith("prefill")):
            send(context, link, message)

    assert_caught(r"prefill-\d still works for", hint=26)


def test_admitting_more_requests_than_buffers_have_seats_is_caught(plant, without_audit):
    @plant(BlockPool, "__init__")
    def _(init, pool, limits):
        init(pool, limits)
        pool.free_seats = list(range(2 * limits.num_seats))

    assert_caught("a step uses seats")


def test_seats_that_are_sized_by_the_batch_are_caught_at_start_up(monkeypatch):
    monkeypatch.setattr(limits.Limits, "num_seats", property(lambda self: self.max_num_seqs))
    assert_caught("cannot start: Admission allows")


def test_treating_abort_as_preemption_is_caught(plant):
    @plant(Scheduler, "finish")
    def _(finish, scheduler, request, outcome, *tokens):
        if outcome.reason is Reason.CANCELLED and request.allocation and not request.is_fetch:
            scheduler.preempt(request)
        else:
            finish(scheduler, request, outcome, *tokens)

    assert_caught(r"decode-\d still works for", hint=250)


def test_an_abort_that_misses_queued_requests_is_caught(plant):
    @plant(Scheduler, "finish")
    def _(finish, scheduler, request, outcome, *tokens):
        if outcome.reason is not Reason.CANCELLED or request.phase is not Phase.WAITING:
            finish(scheduler, request, outcome, *tokens)

    assert_caught("still works for", hint=81)


def test_a_set_of_aborted_ids_that_grows_for_ever_is_caught(plant):
    @plant(Scheduler, "finish")
    def _(finish, scheduler, request, outcome, *tokens):
        if outcome.reason is Reason.CANCELLED:
            vars(scheduler).setdefault("aborted_ids", set()).add(request.id)
        finish(scheduler, request, outcome, *tokens)

    assert_caught("entries in Scheduler.aborted_ids")


def test_accepting_what_only_decode_has_room_for_is_caught(monkeypatch):
    def decode_limit(streams):
        return max((w.limits.max_model_len for w in streams.decoders if w.limits), default=None)

    monkeypatch.setattr(Streams, "max_model_len", property(decode_limit))
    assert_caught("was not refused at the door")


@pytest.mark.parametrize(
    ("with_heartbeats", "symptom"), [(True, "needed a timer"), (False, "hangs")]
)
def test_a_refusal_that_does_not_reach_decode_is_caught(plant, with_heartbeats, symptom):
    @plant(Context, "send")
    def _(send, context, link, message):
        if not (isinstance(message, Finished) and link.startswith("decode")):
            send(context, link, message)

    if not with_heartbeats:
        plant(Receiver, "check_known")(lambda *arguments: None)
    assert_caught(symptom, hint=24)


def free_at_once(drop_hold, pool, allocation, name):
    if name == OWNER:
        allocation.holds.clear()
        pool._release(allocation)
    elif name in allocation.holds:
        drop_hold(pool, allocation, name)


def test_a_free_before_the_last_hold_ends_is_caught_by_the_audit(plant):
    plant(BlockPool, "drop_hold")(free_at_once)
    assert_caught("was released while held by")


def test_a_free_before_the_last_hold_ends_is_caught_at_the_device(plant, without_audit):
    plant(BlockPool, "drop_hold")(free_at_once)
    assert_caught("while a step or copy uses it")


def test_a_free_before_the_last_hold_ends_shows_as_wrong_tokens(plant, without_audit, monkeypatch):
    plant(BlockPool, "drop_hold")(free_at_once)
    plant(InFlight, "begin_copy")(lambda begin_copy, *arguments: begin_copy(*arguments[:-1], ()))
    monkeypatch.setattr(cluster, "check_memory", lambda *arguments: None)
    # KV for a request that has left lands in the blocks that the next request was given.
    script = Script(worker("decode-0", copy_s=0.1, min_remote_tokens=8), worker("prefill-0"))
    leaver, effects = script.send(prompt(11), 9), []
    script["decode-0"].observers.append(lambda process, event, new: effects.extend(new))
    script.until(lambda: any(isinstance(effect, ReadKV) for effect in effects))
    script.clients.leave(leaver)
    with pytest.raises(Violation, match="got the wrong tokens"):
        script.finish(script.send(prompt(6, 1), 20))


def test_caching_blocks_before_they_are_written_shows_as_wrong_tokens(plant, without_audit):
    @plant(Admission, "_try_admit")
    def _(try_admit, admission, request, kept):
        shortage = try_admit(admission, request, kept)
        if request.allocation:
            admission._cache._publish(request, range(len(request.hashes)))
        return shortage

    assert_caught("got the wrong tokens")


def test_a_resume_that_repeats_a_token_is_caught(plant):
    @plant(Streams, "_resume")
    def _(resume, streams, stream):
        del stream.output[-1:]
        resume(streams, stream)

    assert_caught("got the wrong tokens", hint=36)


def test_a_lost_wake_up_is_caught(plant):
    @plant(Engine, "_receive")
    def _(receive, engine, link, message):
        receive(engine, link, message)
        if engine.table.in_phase[Phase.READY]:
            engine.is_paused = True

    assert_caught("hangs|in vain")


def test_a_preempted_request_that_takes_its_own_blocks_for_cache_hits_is_caught(plant):
    @plant(Request, "cap_cached")
    def _(cap_cached, request, num_tokens):
        request.num_cached = num_tokens

    assert_caught("tokens cached, but shares", hint=226)


def test_keeping_the_rows_of_missed_drafts_is_caught(plant):
    @plant(InFlight, "end_step")
    def _(end_step, in_flight, results):
        scheduled = {work.request: work.request.num_scheduled for work in in_flight.steps[0][1]}
        ended = end_step(in_flight, results)
        for request, num_scheduled in scheduled.items():
            request.num_scheduled = num_scheduled
        return ended

    assert_caught("rows, but . are in steps")


def test_caching_the_kv_of_a_missed_draft_shows_as_wrong_tokens(plant, without_audit):
    @plant(Scheduler, "finish")
    def _(finish, scheduler, request, outcome, tokens=()):
        if tokens and scheduler._limits.max_drafts:  # The last token's slot never had its KV.
            scheduler._cache.commit(request, len(request.tokens))
        finish(scheduler, request, outcome, tokens)

    assert_caught("got the wrong tokens", hint=84)


def test_a_draft_without_a_block_is_caught(plant, without_audit):
    @plant(Batcher, "_reserve_drafts")
    def _(reserve, batcher, request, num_drafts):
        return max(0, min(num_drafts, request.max_length - 2 - request.num_scheduled))

    assert_caught("more rows than its blocks hold")


def test_reclaiming_a_handoff_without_telling_prefill_is_caught(plant):
    @plant(Receiver, "_close")
    def _(close, receiver, handoff, result):
        with pytest.MonkeyPatch.context() as patch:
            if result == "reclaimed":
                patch.setattr(receiver._context, "send", lambda link, message: None)
            close(receiver, handoff, result)

    assert_caught(r"prefill-\d still works for", hint=26)


def test_a_prefix_hash_without_the_adapter_shows_as_wrong_tokens(plant):
    plant(kv_cache, "cache_key")(lambda cache_key, salt, adapter: cache_key(salt, None))
    assert_caught("got the wrong tokens")


def take_any_slot(find, slots, *arguments):
    return find(slots, *arguments) or 0


def test_giving_away_an_adapter_slot_in_use_is_caught_by_the_audit(plant):
    plant(AdapterSlots, "find")(take_any_slot)
    assert_caught("has another adapter in its slot")


def test_giving_away_an_adapter_slot_in_use_shows_as_wrong_tokens(plant, without_audit):
    plant(AdapterSlots, "find")(take_any_slot)
    assert_caught("got the wrong tokens")


def test_an_adapter_slot_that_is_never_given_back_is_caught_by_the_audit(plant):
    plant(AdapterSlots, "give_back")(lambda *arguments: None)
    assert_caught("the adapter slots count")


def test_an_adapter_slot_that_is_never_given_back_shows_as_a_hang(plant, without_audit):
    plant(AdapterSlots, "give_back")(lambda *arguments: None)
    assert_caught("hangs|in vain")


def test_freeing_a_block_before_its_store_ends_is_caught_at_the_device(plant, without_audit):
    @plant(InFlight, "begin_copy")
    def _(begin_copy, in_flight, kind, request, end, blocks):
        if kind is not CopyKind.STORE:
            return begin_copy(in_flight, kind, request, end, blocks)
        id = begin_copy(in_flight, kind, request, end, ())
        request.allocation.holds.remove(f"copy {id}")
        return id

    assert_caught("while a step or copy uses it")


def test_a_restore_from_the_wrong_slot_shows_as_wrong_tokens(plant):
    @plant(KVCache, "match")
    def _(match, cache, *arguments):
        prefix = match(cache, *arguments)
        return replace(prefix, host_slots=[slot - 1 for slot in prefix.host_slots])

    assert_caught("got the wrong tokens", hint=32)


def test_sizing_steps_in_tokens_alone_is_caught(plant):
    plant(StepCosts, "largest_step_within")(lambda *arguments: Terms(math.inf, math.inf, math.inf))
    assert_caught("slow, but not stuck", hint=62)


def test_counting_the_time_of_a_freeze_against_a_step_is_caught(plant):
    plant(Context, "set_time")(lambda set_time, context, now: setattr(context, "now", now))
    assert_caught("slow, but not stuck", hint=55)


def test_a_cached_prompt_that_waits_for_a_load_slot_is_caught(plant):
    @plant(Admission, "note_queued")
    def _(note_queued, admission, request):
        request.handoff_block = b"" if request.may_hand_off else None

    assert_caught("waits for a load slot needlessly", hint=48)


def test_resuming_on_other_weights_shows_as_wrong_tokens(plant):
    @plant(Worker, "find_obstacle")
    def _(find_obstacle, worker, stream):
        stream.binding.version, stream.binding.fingerprint = None, None
        return find_obstacle(worker, stream)

    assert_caught("got the wrong tokens", hint=79)


def test_waiting_for_a_worker_that_cannot_come_is_caught(plant):
    plant(streams, "find_dead_end")(lambda *arguments: None)
    script = Script(worker("decode-0"), faulty=True)
    script.cluster.next_specs["decode-0"] = worker("decode-0", weights=1)
    client = script.send(prompt(4), 50)
    script.until(lambda: client.output)
    script["decode-0"].kill()
    with pytest.raises(Violation, match="hangs"):
        script.finish(client)


def test_resuming_with_more_tokens_than_a_smaller_pool_holds_is_caught(plant):
    plant(Worker, "max_tokens_for")(lambda max_tokens_for, worker, stream: stream.max_tokens)
    assert_caught("Reason.INVALID.*which is not so", hint=36)


def test_suggesting_a_prefill_worker_with_other_weights_is_caught(plant):
    plant(candidates, "find_mismatch")(lambda *arguments: None)
    assert_caught("which has other weights")


def test_running_a_request_before_its_adapter_is_loaded_is_caught(plant, without_audit):
    plant(Preparation, "await_adapter")(lambda *arguments: None)
    assert_caught("needs an adapter that is not loaded")


def test_keeping_the_kv_of_a_sequence_that_outgrows_long_ropes_short_context_is_caught(plant):
    plant(Scheduler, "_outgrew_short_context")(lambda *arguments: False)
    assert_caught("got the wrong tokens")


def test_preempting_one_request_after_another_for_one_block_is_caught(monkeypatch):
    monkeypatch.setattr(BlockPool, "has_returning", False)
    assert_caught("preempted while other memory was about to return", hint=48)


def test_preempting_the_most_urgent_request_is_caught(plant):
    plant(Scheduler, "_choose_victim")(lambda choose, scheduler: scheduler._table.holders[0])
    assert_caught("was preempted before", hint=30)


def test_a_paused_prefill_worker_that_takes_fetches_is_caught(plant):
    @plant(Engine, "_refuse_fetches")
    def _(refuse_fetches, engine):
        is_paused_prefill = (engine.role, engine.status) == ("prefill", "paused")
        return None if is_paused_prefill else refuse_fetches(engine)

    assert_caught("is paused, and has a fetch", hint=21)


def test_admitting_small_requests_past_one_that_does_not_fit_is_caught(plant):
    @plant(Admission, "_admit_waiting")
    def _(admit_waiting, admission):
        admit_waiting(admission)
        for request in [r for r in admission._waiting if not r.may_hand_off]:
            request.shortage = admission._try_admit(request, set())

    assert_caught("was admitted before", hint=54)


def test_a_runner_that_is_not_told_of_a_seats_new_occupant_shows_as_wrong_tokens(plant):
    @plant(InFlight, "launch_step")
    def _(launch_step, in_flight, slices, weight):
        for request, s in slices.items():
            if s.seat in in_flight._occupants:
                in_flight._occupants[s.seat] = request.allocation
        launch_step(in_flight, slices, weight)

    assert_caught("got the wrong tokens")


def test_evicting_the_adapter_of_a_request_that_was_passed_is_caught(plant):
    plant(AdapterSlots, "find")(lambda find, slots, digest, kept=(): find(slots, digest))
    with pytest.raises(Violation, match="was evicted for a later request"):
        pass_an_adapter_request()


def test_abandoning_a_step_that_another_request_needs_is_caught(plant):
    @plant(InFlight, "abandon_steps_of")
    def _(abandon_steps_of, in_flight, allocation):
        for step, _ in in_flight.steps:
            if f"step {step.id}" in allocation.holds:
                in_flight._context.emit(AbandonStep(step.id))

    assert_caught("got the wrong tokens|which is not so", hint=66)


def test_a_read_that_is_trusted_without_its_confirmation_shows_as_wrong_tokens(plant):
    commit = Receiver.commit
    plant(Receiver, "commit")(lambda *arguments: None)

    @plant(Receiver, "_report_taken")
    def _(report_taken, receiver, handoff):
        num_taken = handoff.num_taken
        report_taken(receiver, handoff)
        if handoff.num_taken > num_taken:
            commit(receiver, handoff, handoff.num_taken)

    assert_caught("got the wrong tokens", hint=156)


def test_staying_in_the_blocks_of_a_read_that_was_given_up_is_caught(plant):
    plant(Engine, "_requeue")(lambda requeue, engine, request: engine.receiver.settle(request))
    assert_caught("uses blocks that a read may overwrite", hint=73)


def test_staying_in_the_blocks_of_a_late_read_shows_as_wrong_tokens(plant, without_audit):
    plant(Engine, "_requeue")(lambda requeue, engine, request: engine.receiver.settle(request))
    with pytest.raises(Violation, match="got the wrong tokens"):
        land_a_late_read()


def test_freeing_the_blocks_under_an_endless_read_is_caught_at_the_device(plant, without_audit):
    @plant(Reads, "_strand")
    def _(strand, reads, read):
        read.blocks = ()
        strand(reads, read)

    assert_caught("while a step or copy uses it", hint=59)


def test_waiting_for_an_endless_read_shows_as_a_hang(plant, without_audit):
    plant(Reads, "_watch")(lambda *arguments: None)
    script = over_nixl()
    script["decode-0"].reader.hangs = True
    with pytest.raises(Violation, match="hangs"):
        script.finish(script.send(prompt(30)))


def test_waiting_for_the_blocks_of_an_endless_read_shows_as_a_hang(plant):
    plant(Reads, "watch_starvation")(lambda *arguments: None)
    script = over_nixl(num_blocks=10)
    script["decode-0"].reader.hangs = True
    with pytest.raises(Violation, match="hangs"):
        script.finish(script.send(prompt(30)))


def test_sizing_steps_as_if_lent_cores_were_never_taken_back_is_caught(plant):
    plant(batching, "share_of")(lambda *arguments, **named: 1)
    assert_caught(
        "slow, but not stuck", lambda w: w.limits.num_sharing > 2 and w.row_s > 0.01, hint=545
    )


def test_a_stale_snapshot_shows_as_wrong_tokens(plant, without_audit):
    @plant(Snapshots, "publish")
    def _(publish, snapshots, allocation, hashes, rows):
        publish(snapshots, allocation, [*hashes[1:], b"none"], rows)  # one block too late

    assert_caught("got the wrong tokens")


def test_a_snapshot_that_no_step_has_written_shows_as_wrong_tokens(plant):
    @plant(Snapshots, "plan")
    def _(plan, snapshots, request, num_rows):
        return tuple(s for s in plan(snapshots, request, num_rows) if s.position < num_rows)

    assert_caught("got the wrong tokens")


def test_a_state_that_advances_twice_over_missed_drafts_shows_as_wrong_tokens(plant):
    plant(Device, "_keep_states")(lambda keep, device, s, all, end: keep(device, s, all, max(all)))
    assert_caught("got the wrong tokens")


def test_a_state_that_advances_twice_after_a_handoff_shows_as_wrong_tokens(plant):
    @plant(Snapshots, "find")
    def _(find, snapshots, request, position):
        return request.allocation.blocks.state  # Later steps have advanced it past `position`.

    assert_caught("got the wrong tokens", hint=75)


def test_a_block_that_leaves_its_window_too_early_shows_as_wrong_tokens(
    plant, without_audit, monkeypatch
):
    @plant(limits.Limits, "window_starts")
    def _(window_starts, limits, position, block_size=None):
        # The next token attends to `window - 1` earlier ones, so this keeps one too few.
        shorter = tuple(window and max(1, window - 2) for window in limits.windows)
        return window_starts(replace(limits, windows=shorter), position, block_size)

    monkeypatch.setattr(cluster, "check_memory", lambda *arguments: None)
    assert_caught("got the wrong tokens")


def test_a_block_that_never_leaves_its_window_is_caught(plant):
    plant(KVCache, "_slide_windows")(lambda *arguments: None)
    assert_caught("holds a block that has left its window")


def test_going_on_midway_through_a_handoff_of_state_shows_as_wrong_tokens(monkeypatch):
    def lose_prefill_midway():
        state = {"blocks_per_snapshot": 16}
        workers = worker("decode-0", **state), worker("prefill-0", step_s=1, **state)
        script = Script(*workers, model=Model(state_size=2), faulty=True)
        client = script.send(prompt(60), 9)
        script.until(lambda: script.phase("decode-0", client) == "receiving")
        request = script.request("decode-0", client)
        script.until(lambda: 0 < request.num_computed == request.num_scheduled < 59)
        script["prefill-0"].kill()
        script.finish(client)

    lose_prefill_midway()
    monkeypatch.setattr(limits.Limits, "can_resume_anywhere", True)
    with pytest.raises(Violation, match="got the wrong tokens"):
        lose_prefill_midway()

"""How long the core takes between two steps. Run: python -m benchmarks.planning"""

import statistics
import time
from collections import deque

from baton.core.engine.engine import Engine
from baton.core.protocol.events import Effect, Launch, LinkUp, Received, StepDone
from baton.core.protocol.limits import Limits, Timeouts
from baton.core.protocol.messages import Generation, Hello, Labels, Submit
from baton.core.protocol.step import Result, Sampling, Step, Token

NUM_RUNNING, NUM_STEPS, PROMPT_TOKENS = 256, 500, 256
LIMITS = Limits(
    max_model_len=1024,
    max_num_seqs=NUM_RUNNING,
    max_num_batched_tokens=8192,
    block_size=16,
    num_blocks=20_000,
    max_inflight_loads=16,
    max_queued_requests=20_000,
    min_remote_tokens=64,
    steps_in_flight=2,
    lookahead=True,
)


def measure(num_waiting: int) -> tuple[float, float]:
    """Median milliseconds to plan and launch a step, and to take its results."""
    engine = Engine("decode", LIMITS, Timeouts(**dict.fromkeys(Timeouts.__struct_fields__, 1e6)), 1)
    steps: deque[Step] = deque()

    def note(effects: list[Effect]) -> None:
        steps.extend(effect.step for effect in effects if isinstance(effect, Launch))

    hello = Hello(id="gateway", boot_id="", pid=0, fingerprint={}, peer_timeout_s=1e6)
    engine.handle(LinkUp("gateway", hello), 0)
    for id in range(NUM_RUNNING + num_waiting):
        prompt = [id] * (PROMPT_TOKENS + id % 16)
        generation = Generation(
            labels=Labels(""), prompt=prompt, max_tokens=700, sampling=Sampling()
        )
        submit = Submit(id=id, generation=generation, output=[], age_s=0, queue_s=1e6, peers=())
        note(engine.handle(Received("gateway", submit), 0))

    planning, taking = [], []
    for _ in range(NUM_STEPS):
        slices = steps.popleft().slices
        done = StepDone([Result((Token(1),) if s.samples else ()) for s in slices], 0.01)
        began_at = time.perf_counter()
        engine.scheduler.end_step(done)
        taken_at = time.perf_counter()
        engine.scheduler.advance()
        planning.append(time.perf_counter() - taken_at)
        taking.append(taken_at - began_at)
        note(engine.context.take_effects())
    assert len(slices) == NUM_RUNNING
    return 1000 * statistics.median(planning), 1000 * statistics.median(taking)


if __name__ == "__main__":
    print(f"| {NUM_RUNNING} running | Plan a step, ms | Take its results, ms |\n|---|---|---|")
    for num_waiting in (0, 10_000):
        plan_ms, take_ms = measure(num_waiting)
        print(f"| {num_waiting:,} waiting | {plan_ms:.2f} | {take_ms:.2f} |")

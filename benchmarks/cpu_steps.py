"""Times whole steps on the CPU kernels, from `Runner.run` to sampled tokens.

Usage: python -m benchmarks.cpu_steps [--threads N] [--model NAME] [CASE ...]
"""

import argparse
import random
import statistics
import time
from dataclasses import dataclass

import torch

from baton.core.protocol.step import Sampling, Step
from baton.model.checkpoint import Checkpoint
from baton.runner.load import load_runner
from baton.runner.runner import Runner
from baton.settings import Settings
from tests.steps import begin_at, planes_of, step_of

BLOCK_SIZE = 16
GREEDY = Sampling()


@dataclass(frozen=True)
class Case:
    num_sequences: int
    context: int  # tokens that each sequence already has
    num_tokens: int = 1  # and gets in the step
    sampling: Sampling = GREEDY

    @property
    def blocks_per_sequence(self) -> int:
        return -(-(self.context + self.num_tokens) // BLOCK_SIZE)


CASES = {
    "decode-1": Case(1, 192),
    "decode-4": Case(4, 192),
    "decode-8": Case(8, 192),
    "decode-16": Case(16, 192),
    "decode-16-top-p": Case(16, 192, sampling=Sampling(temperature=1.0, top_p=0.9)),
    "decode-64": Case(64, 192),
    "decode-8-long": Case(8, 1100),
    "decode-1-8k": Case(1, 8000),
    "chunk-128": Case(1, 0, 128),
    "chunk-512": Case(1, 0, 512),
    "chunk-512-long": Case(1, 1024, 512),
    "chunk-512-8k": Case(1, 7680, 512),
}


def build_step(runner: Runner, case: Case) -> Step:
    draw = random.Random(0)
    size = case.blocks_per_sequence
    # Scattered, as in a pool that has been in use for a while.
    blocks = draw.sample(range(runner.limits.num_blocks), case.num_sequences * size)
    vocabulary, length = range(runner.decoder.spec.vocab_size), case.context + case.num_tokens
    sequences = [
        begin_at(
            seat,
            tuple(blocks[seat * size : (seat + 1) * size]),
            draw.choices(vocabulary, k=length),
            case.context,
            case.sampling,
        )
        for seat in range(case.num_sequences)
    ]
    return step_of(sequences)


def time_step(runner: Runner, step: Step, seconds: float) -> list[float]:
    """Milliseconds for each of at least three repeats."""
    times_ms: list[float] = []
    while len(times_ms) < 3 or sum(times_ms) < 1000 * seconds:
        start = time.perf_counter()
        runner.run(step)
        times_ms.append(1000 * (time.perf_counter() - start))
    return times_ms


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--seconds", type=float, default=1.0, help="to spend on each case")
    parser.add_argument("--quantization")
    parser.add_argument("--kv-cache-dtype", default="auto")
    args = parser.parse_args()
    for name in set(args.cases) - CASES.keys():
        parser.error(f"There is no case {name}.")
    cases = {name: CASES[name] for name in args.cases or CASES}
    settings = Settings(
        model=args.model,
        device="cpu",
        kernels="cpu",
        threads=args.threads,
        quantization=args.quantization,
        kv_cache_dtype=args.kv_cache_dtype,
        block_size=BLOCK_SIZE,
        num_kv_blocks=1024,
    )
    runner, _ = load_runner(settings, Checkpoint.find(args.model))
    # Pages that were never written all map to one page of zeros, which reads too fast.
    for half in planes_of(runner):
        half[:] = torch.randn(half.shape[2:])
    print(f"{args.model} on {runner.decoder.kernels.name}, threads: {args.threads}")
    print(f"{'case':<16}{'median ms':>10}{'best ms':>10}")
    for name, case in cases.items():
        times_ms = time_step(runner, build_step(runner, case), args.seconds)
        print(f"{name:<16}{statistics.median(times_ms):>10.2f}{min(times_ms):>10.2f}", flush=True)


if __name__ == "__main__":
    main()

"""Steps of every kind, and the checks that a warm runner passes on them."""

import random
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import torch
import triton  # type: ignore[import-untyped]  # It has no type information.
from llguidance import LLMatcher, LLTokenizer
from msgspec.structs import replace

from baton.core.protocol.step import Blocks, Result, Sampling, Step
from baton.runner.grammars import compile_grammar
from baton.runner.paged import PendingStep
from baton.runner.runner import Runner
from tests.steps import begin_at, next_step, step_of
from tests.tiny import build_tokenizer
from tests.vocabulary import EOS

DIGITS = LLMatcher.grammar_from_regex("[0-9]+x")
EDITED = [
    Sampling(temperature=1.0, grammar=DIGITS, min_tokens=9, logprobs=2, logit_bias=((20, 1.0),)),
    Sampling(logit_bias=((EOS, 100.0), (40, 50.0)), min_tokens=2),
    # The bias would repeat one token for ever, and each penalty takes it back.
    Sampling(logit_bias=((8, 20.0), (9, 20.0)), repetition_penalty=30.0, logprobs=0),
    Sampling(logit_bias=((40, 20.0),), presence_penalty=20.0, frequency_penalty=20.0),
    Sampling(temperature=2.0, min_p=0.7),
]
_SAMPLINGS = [
    None,
    Sampling(),
    Sampling(logprobs=0),
    Sampling(temperature=1.0, seed=-1),
    Sampling(temperature=0.6, top_p=0.9, logprobs=5),
    Sampling(temperature=0.7, top_k=20, top_p=0.8),
    *EDITED,
]


def allow_grammars(runner: Runner, *grammars: str) -> None:
    """The tokens are single bytes. Those beyond them are never allowed."""
    tokenizer = build_tokenizer().backend_tokenizer.to_str()
    vocabulary = LLTokenizer(tokenizer, runner.decoder.spec.vocab_size, EOS)
    for grammar in (DIGITS, *grammars):
        runner.grammars.compiled[grammar] = compile_grammar(vocabulary, grammar)


def random_steps(runner: Runner, count: int) -> Iterator[Step]:
    """Their sizes include 1, multiples of 16 and neither, which Triton would tell apart.

    The sequences share their blocks, so the tokens that come out mean nothing.
    """
    limits, rng = runner.limits, random.Random(0)
    table = tuple(range(limits.max_blocks_per_seat))
    blocks = Blocks((table,) * len(limits.windows), tuple(range(limits.state_blocks)))
    allow_grammars(runner)

    def size(most: int) -> int:
        return min(most, rng.choice([1, 2, 16, rng.randint(1, 40), rng.randint(1, most)]))

    for index in range(count):
        num_sequences = size(limits.max_running)
        spare = (limits.max_num_batched_tokens - num_sequences) * (index % 2)
        num_to_score = (limits.max_logit_rows - num_sequences) * (index % 3 == 0)
        sequences = []
        for seat in range(num_sequences):
            num_tokens = size(min(spare + 1, limits.max_model_len))
            spare -= num_tokens - 1
            start = size(limits.max_model_len - num_tokens + 1) - 1
            tokens = rng.choices(range(runner.decoder.spec.vocab_size), k=num_tokens)
            sampling = None if index % 5 == 4 else rng.choice(_SAMPLINGS)
            is_scored = 1 < num_tokens <= num_to_score
            num_to_score -= (num_tokens - 1) * is_scored
            most_drafts = min(spare, num_to_score, limits.max_model_len - start - num_tokens)
            num_drafts = min(most_drafts, 3) if sampling and not is_scored else 0
            spare, num_to_score = spare - num_drafts, num_to_score - num_drafts
            # A text that repeats makes n-grams give drafts.
            text = [5] * (start + num_tokens) if num_drafts else [5] * start + tokens
            sequence = begin_at(
                seat,
                table,
                text,
                start,
                sampling,
                num_prompt_tokens=None if sampling and sampling.grammar else 1,
                num_drafts=num_drafts,
                is_scored=is_scored,
            )
            new, own = sequence
            adapter_slot = rng.choice([None, 0, 1]) if index % 4 == 3 else None
            sequences.append((replace(new, adapter_slot=adapter_slot), replace(own, blocks=blocks)))
        yield replace(step_of(sequences), id=index)


@contextmanager
def watch_compiles() -> Iterator[list[str]]:
    """The kernels that Triton compiles, or loads from its cache on disk, in the meantime."""
    names: list[str] = []
    with triton.knobs.runtime.scope():
        triton.knobs.runtime.jit_post_compile_hook = lambda fn, **_: names.append(fn.name)
        yield names


def check_no_compiles(runner: Runner, count: int, compiled_at_start: list[str]) -> str:
    assert compiled_at_start, "the watch sees no compiles at all"
    with watch_compiles() as compiled:
        for step in random_steps(runner, count):
            runner.run(step)
    assert not compiled, f"steps compiled {compiled}"
    return f"{len(compiled_at_start)} kernels at start, none in {count} steps"


def check_no_waits(runner: Runner, count: int) -> str:
    """Torch reports each call that waits for the device. Beginning a step must make none."""
    with warnings.catch_warnings(action="ignore"):  # It announces itself as a prototype.
        torch.cuda.set_sync_debug_mode("warn")

    def begin(step: Step) -> PendingStep[list[Result]]:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            pending = runner.begin(step)
        waits = [f"{w.filename}:{w.lineno}" for w in caught if "synchroniz" in str(w.message)]
        assert not waits, f"step {step.id} waited at {waits}"
        return pending

    try:
        for step in random_steps(runner, count):
            begin(step).finish()
        first = step_of([begin_at(0, (0,), [5, 6], 0, Sampling())])
        for pending in [begin(first), begin(next_step(first))]:  # The second runs ahead.
            pending.finish()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    return f"in none of {count} steps"

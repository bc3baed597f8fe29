"""Times Baton's steps beside transformers' and the card's ceilings, then checks that runner."""

import gc
import random
import time
from functools import partial

import torch
from llguidance import LLMatcher
from torch import Tensor

from baton.core.protocol.step import Sampling, Step
from baton.runner.gpu_memory import DRIVER_BYTES
from baton.runner.load import start_runner
from baton.runner.runner import Runner
from baton.runner.sizing import memory_budget
from baton.settings import Settings
from benchmarks.gpu_check import traffic
from benchmarks.gpu_check.baseline import Baseline
from benchmarks.gpu_check.ceilings import DATA_SHEETS, Ceilings, measure_ceilings, median_seconds
from benchmarks.gpu_check.random_weights import RandomWeights
from benchmarks.gpu_check.report import Report
from benchmarks.gpu_check.workload import (
    LLAMA_8B,
    QWEN3_30B,
    TINY,
    TINY_EXPERTS,
    Timings,
    Workload,
    decode_bytes,
    prefill_flops,
)
from tests.steps import begin_at, next_step, step_of

_GREEDY = Sampling()
_NUM_COMPARED = 4
_NUM_DRAFTS = 4
_OPTIONS = {
    "Greedy": _GREEDY,
    "Temperature 1, top-p 0.9": Sampling(temperature=1.0, top_p=0.9),
    "Temperature 1, top-k 50": Sampling(temperature=1.0, top_k=50),
    "5 logprobs": Sampling(logprobs=5),
    "Repetition and frequency penalties": Sampling(repetition_penalty=1.1, frequency_penalty=0.5),
    "A grammar": Sampling(grammar=LLMatcher.grammar_from_regex("[0-9]{999}")),
}

# Both sides round to bfloat16 in each layer. Unrelated logits would differ by about 5.
_LOGPROB_TOLERANCE = 0.5


def run(device: torch.device, report: Report) -> None:
    on_gpu = device.type == "cuda"
    work = LLAMA_8B if on_gpu else TINY
    ceilings = measure_ceilings(device, 8192 if on_gpu else 64)
    print(f"Measured with torch: {ceilings}.")
    if on_gpu and (sheet := DATA_SHEETS.get(torch.cuda.get_device_name(device))):
        print(f"Percentages are of the data sheet's {sheet}.")
        ceilings = sheet

    baseline = Baseline(work, device)
    theirs = baseline.time()
    text = work.prompts(1, max(work.contexts) + _NUM_COMPARED)[0].tolist()
    expected = baseline.logprobs(text)[-_NUM_COMPARED:]
    baseline.leave_device()

    small = {} if on_gpu else {"num_kv_blocks": 4, "max_model_len": 12, "max_num_seqs": 2}
    settings = Settings.model_validate({"model": "random", "kernels": "cuda"} | small)
    began = time.monotonic()
    with traffic.watch_compiles() as compiled:
        runner = start_runner(settings, work.model_spec(), baseline, device)
    elapsed = time.monotonic() - began
    print(f"Started in {elapsed:.0f} s with a pool of {runner.limits.pool_tokens:,} tokens.")
    _print_tables(work, _time(runner, work), theirs, ceilings)
    _print_options(runner, work)

    report.check("log-probabilities are transformers'", _check_logprobs, runner, text, expected)
    if on_gpu:
        report.check("no step compiles", traffic.check_no_compiles, runner, 60, compiled)
        report.check(
            "no step waits for the device as it begins", traffic.check_no_waits, runner, 30
        )
        report.check("memory stays within the share", _check_memory, settings, device)
    del runner
    gc.collect()
    torch.cuda.empty_cache()
    _time_experts(QWEN3_30B if on_gpu else TINY_EXPERTS, settings, device, ceilings)


def _time_experts(
    work: Workload, settings: Settings, device: torch.device, ceilings: Ceilings
) -> None:
    """Each step begins before the last one's tokens are read, as it does in a worker."""
    spec, (context,) = work.model_spec(), work.contexts
    runner = start_runner(settings, spec, RandomWeights(work, device), device)
    count = runner.limits.blocks_for(context + 3 + work.num_decodes)
    print(f"\n| Experts: decode after {context:,} tokens, batch | Step, ms | Tokens/s |")
    print("|---|---|---|")
    seconds = {}
    for size in work.batch_sizes:
        prompts = work.prompts(size, context).tolist()
        tables = [tuple(range(seat * count, (seat + 1) * count)) for seat in range(size)]
        for seat, prompt in enumerate(prompts):
            runner.run(step_of([begin_at(seat, tables[seat], prompt)]))
        firsts = [begin_at(i, tables[i], prompts[i], context - 1, _GREEDY) for i in range(size)]
        seconds[size] = _time_ahead(runner, step_of(firsts), work)
        print(f"| {size} | {seconds[size] * 1e3:.2f} | {size / seconds[size]:,.0f} |")
    share = decode_bytes(spec, context) / seconds[1] / ceilings.bytes_per_s
    print(
        f"\nBatch 1 reads its active weights and KV at {share:.1%} of the bandwidth. Target: 60%."
    )


def _time_ahead(runner: Runner, step: Step, work: Workload) -> float:
    pending = runner.begin(step)

    def decode() -> None:
        nonlocal step, pending
        step = next_step(step)
        pending, last = runner.begin(step), pending
        last.finish()

    seconds = median_seconds(decode, work.num_decodes)
    pending.finish()
    return seconds


def _time(runner: Runner, work: Workload) -> Timings:
    """Whole steps, from the engine's request to the tokens on the host, over scattered blocks."""
    limits = runner.limits
    shuffled = tuple(random.Random(0).sample(range(limits.num_blocks), limits.num_blocks))
    prefill = {}
    for length in work.prompt_lengths:
        prompt = work.prompts(1, length)[0].tolist()
        step = step_of([begin_at(0, shuffled[: limits.blocks_for(length)], prompt, 0, _GREEDY)])
        prefill[length] = median_seconds(partial(runner.run, step), work.num_prefills)

    decode = {}
    for context in work.contexts:
        count = limits.blocks_for(context + 1 + work.num_decodes)
        prompts = work.prompts(max(work.batch_sizes), context).tolist()
        tables = [shuffled[seat * count : (seat + 1) * count] for seat in range(len(prompts))]
        for seat, prompt in enumerate(prompts):
            runner.run(step_of([begin_at(seat, tables[seat], prompt)]))
        for size in work.batch_sizes:
            step = step_of(
                [begin_at(i, tables[i], prompts[i], context - 1, _GREEDY) for i in range(size)]
            )
            runner.run(step)
            decode[context, size] = _time_decode(runner, step, work)
    return Timings(prefill, decode)


def _time_decode(runner: Runner, step: Step, work: Workload) -> float:
    def decode() -> None:
        nonlocal step
        step = next_step(step)
        runner.run(step)

    return median_seconds(decode, work.num_decodes)


def _print_tables(work: Workload, ours: Timings, theirs: Timings, ceilings: Ceilings) -> None:
    config = work.model_spec()

    def row(size: int, seconds: float, their_seconds: float, share: float) -> None:
        print(
            f"| {size:,} | {seconds * 1e3:.2f} | {size / seconds:,.0f} | {share:.1%} "
            f"| {their_seconds * 1e3:.2f} | {their_seconds / seconds:.2f}x |"
        )

    columns = "| {} | Step, ms | Tokens/s | {} | transformers, ms | Speed-up |\n" + "|---" * 6 + "|"
    print("\n" + columns.format("Prefill, tokens", "Of peak FLOP/s"))
    for length, seconds in ours.prefill.items():
        share = prefill_flops(config, length) / seconds / ceilings.flops_per_s
        row(length, seconds, theirs.prefill[length], share)
    for context in work.contexts:
        print("\n" + columns.format(f"Decode after {context:,} tokens, batch", "Of bandwidth"))
        for size in work.batch_sizes:
            seconds = ours.decode[context, size]
            rate = decode_bytes(config, size * (context + work.num_decodes // 2)) / seconds
            row(size, seconds, theirs.decode[context, size], rate / ceilings.bytes_per_s)
    print(
        "\nTargets on an H100: prefill at 50% of peak FLOP/s, decode at 70% of bandwidth at batch "
        "1,\nand batched decode at 3x transformers.\n"
    )


def _print_options(runner: Runner, work: Workload) -> None:
    """One decode, repeated with each option set for all its sequences."""
    context, sizes = max(work.contexts), work.batch_sizes
    count = runner.limits.blocks_for(context + 1 + _NUM_DRAFTS)
    texts = work.prompts(max(sizes), context + 1).tolist()
    tables = [tuple(range(seat * count, (seat + 1) * count)) for seat in range(len(texts))]
    for seat, text in enumerate(texts):
        runner.run(step_of([begin_at(seat, tables[seat], text)]))

    def row(name: str, sampling: Sampling, drafts: list[int]) -> None:
        if sampling.grammar:
            traffic.allow_grammars(runner, sampling.grammar)
        sequences = [
            begin_at(
                seat,
                tables[seat],
                text + drafts,
                context,
                sampling,
                num_prompt_tokens=None if sampling.grammar else context // 2,
                is_scored=bool(drafts),
            )
            for seat, text in enumerate(texts)
        ]
        times = []
        for step in (step_of(sequences[:size]) for size in sizes):
            runner.run(step)  # Only the first step of a sequence pays for taking its seat.
            again = partial(runner.run, Step(slices=step.slices))
            times.append(median_seconds(again, work.num_prefills))
        print(f"| {name} |" + "".join(f" {seconds * 1e3:.2f} |" for seconds in times))

    print(f"| Decode after {context:,} tokens, ms |" + "".join(f" Batch {n} |" for n in sizes))
    print("|---" * (1 + len(sizes)) + "|")
    for name, sampling in _OPTIONS.items():
        row(name, sampling, [])
    row(f"{1 + _NUM_DRAFTS} scored rows in each sequence", _GREEDY, [0] * _NUM_DRAFTS)
    print(flush=True)


def _check_logprobs(runner: Runner, text: list[int], expected: Tensor) -> str:
    """A chunk, then decodes."""
    blocks = tuple(range(runner.limits.blocks_for(len(text))))
    start, errors = 0, []
    for end, row in enumerate(expected, len(text) - len(expected) + 1):
        (result,) = runner.run(
            step_of([begin_at(0, blocks, text[:end], start, Sampling(logprobs=5))])
        )
        errors += [abs(logprob - row[id_].item()) for id_, logprob in result.tokens[0].top_logprobs]
        start = end
    assert all(error < _LOGPROB_TOLERANCE for error in errors), errors
    return f"within {max(errors):.3f}"


def _check_memory(settings: Settings, device: torch.device) -> str:
    """It takes all that is used on the card for this process's, so run it on an idle card."""
    free, total = torch.cuda.mem_get_info(device)
    used, share = total - free, memory_budget(settings, device)
    driver = used - torch.cuda.memory_reserved(device)
    remark = f"{used >> 20:,} of {share >> 20:,} MiB, {driver >> 20:,} of them outside torch"
    assert used <= share and driver <= DRIVER_BYTES, remark
    return remark

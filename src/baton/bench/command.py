"""`baton bench`: checks the flags, plays the workloads, and reports."""

import asyncio
import gc
import hashlib
import re
import secrets
import sys
import time
from datetime import datetime
from pathlib import Path

import msgspec
import uvloop

from baton.bench.client import Json, ModelCard, connect, parse_base_url
from baton.bench.files import check_plot, check_writable
from baton.bench.load import Load
from baton.bench.options import DEFAULT_URL, BenchOptions
from baton.bench.progress import showing_progress
from baton.bench.report import print_comparison, print_run
from baton.bench.results import Run, read_runs, write_runs
from baton.bench.summary import parse_targets, summarize
from baton.bench.traces import Shape
from baton.bench.workloads import LOAD_FLAGS, Workload, build_workloads, given_flags, warm_up
from baton.errors import SetupError
from baton.system import raise_file_limit

_RECORDED = LOAD_FLAGS - {"workload"} | {"seed", "temperature", "ignore_eos"}
_NOT_FOR_COMPARE = _RECORDED | {
    *("workload", "num_warmups", "model", "extra_body", "label", "result_filename", "result_dir")
}
# Fields that the figures depend on: the values that change nothing, and why others are refused.
_FIXED_FIELDS: dict[str, tuple[tuple[object, ...], str]] = {
    "prompt": ((), "use --dataset-path"),
    "messages": ((), "use --dataset-path"),
    "max_tokens": ((None,), "use --random-output-len or --custom-output-len"),
    "stream": ((True,), "latencies are read from the stream"),
    "n": ((None, 1), "the gaps of several choices would mix"),
    "echo": ((None, False), "the prompt would pass for the first token"),
}


def run_bench(options: BenchOptions) -> int:
    """Return the exit status. Bad options and files are refused before the first request."""
    targets_ms = parse_targets(options.goodput or [])
    if options.plot:
        check_plot(options.plot)
    status = 0
    if options.compare:
        runs = _read_saved(options, targets_ms)
    else:
        runs = uvloop.run(_Bench(options, targets_ms).run())
        has_failed = any(sample.error for run in runs for sample in run.requests)
        status = 130 if runs[-1].interrupted else int(has_failed)
    if options.compare or len(runs) > 1:
        print_comparison(runs)
    if options.plot:
        from baton.bench.plot import draw_runs, save_plot

        save_plot(lambda: draw_runs(runs), options.plot)
        print(f"Drew {options.plot}.")
    return status


class _Bench:
    """The workloads of one command, in turn, against one server."""

    def __init__(self, options: BenchOptions, targets_ms: dict[str, float]) -> None:
        self._options = options
        self._targets_ms = targets_ms
        self._url = parse_base_url(DEFAULT_URL if options.url is None else options.url)
        self._extra_body = _parse_extra_body(options.extra_body)
        self._workloads = build_workloads(options)
        self._path = _result_path(options)

    async def run(self) -> list[Run]:
        options, runs = self._options, list[Run]()
        raise_file_limit()
        gc.freeze()  # A full collection would show as a gap in every stream.
        # Fresh tokens by default, or a second run would find the first one's prompts cached.
        salt = secrets.token_hex(8) if options.seed is None else str(options.seed)
        async with connect(self._url, options.api_key, options.request_timeout) as client:
            card = await client.find_model(options.model)
            fields = {"model": card.id, "temperature": options.temperature} | self._extra_body
            if options.num_warmups:
                load = Load(client, fields, options.vocab_size, f"{salt} warm-up")
                await _warm_up(load, warm_up(self._workloads[0], options.num_warmups))
            for index, workload in enumerate(self._workloads):
                _announce(workload, card)
                load = Load(client, fields, options.vocab_size, f"{salt} {index} {workload.name}")
                runs.append(await self._measure(workload, load, card.id))
                print_run(runs[-1])
                if self._path:
                    write_runs(self._path, runs)
                if runs[-1].interrupted:
                    break
        if self._path:
            print(f"Wrote {self._path}.")
        return runs

    async def _measure(self, workload: Workload, load: Load, model: str) -> Run:
        options = self._options
        date = datetime.now().astimezone().isoformat(timespec="seconds")
        start_cpu_s, interrupted = time.process_time(), False
        async with showing_progress(workload, load):
            try:
                await load.play(workload)
            except asyncio.CancelledError:  # Ctrl-C
                interrupted = True
            run = Run(
                duration_s=round(load.elapsed_s, 6),
                client_cpu_s=round(time.process_time() - start_cpu_s, 3),
                label=options.label or self._default_label(),
                workload=workload.name,
                url=self._url,
                model=model,
                date=date,
                flags=_recorded_flags(options, self._extra_body),
                targets_ms=self._targets_ms,
                interrupted=interrupted,
                requests=sorted(load.samples, key=lambda sample: sample.sent_s),
            )
        run.summary = msgspec.to_builtins(summarize(run))
        return run

    def _default_label(self) -> str:
        file = self._options.result_filename
        return file.stem if file else self._url.split("/")[2]


async def _warm_up(load: Load, workload: Workload) -> None:
    await load.play(workload)
    if all(sample.error for sample in load.samples):
        error = load.samples[0].error or ""
        hint = " Pass the model's --vocab-size." * bool(re.search(r"(?i)token id|vocab", error))
        raise SetupError(f"The warm-up failed. {error}{hint}")


def _announce(workload: Workload, card: ModelCard) -> None:
    requests = workload.requests
    last_s = workload.lanes[0].requests[-1].at_s
    over = f" over {last_s:,.1f} s" if last_s else ""
    print(f"{workload.name}: sending {len(requests):,} requests{over}.", file=sys.stderr)
    lengths = [r.prompt.length + r.output_len for r in requests if isinstance(r.prompt, Shape)]
    if (limit := card.max_model_len) and (count := sum(length > limit for length in lengths)):
        print(
            f"{count:,} of them will not fit the server's context of {limit:,} tokens; the longest "
            f"has {max(lengths):,}. For a trace, lower --length-scale.",
            file=sys.stderr,
        )


def _read_saved(options: BenchOptions, targets_ms: dict[str, float]) -> list[Run]:
    if flags := ["A URL"] * bool(options.url) + given_flags(options, _NOT_FOR_COMPARE):
        raise SetupError(f"{flags[0]} does not go with --compare, which only shows saved results.")
    files = {file.resolve(): file for path in options.compare or [] for file in _files_in(path)}
    runs = [run for file in files.values() for run in read_runs(file)]
    for run in runs:
        run.targets_ms = targets_ms or run.targets_ms
    return runs


def _files_in(path: Path) -> list[Path]:
    files = sorted(path.glob("*.json")) if path.is_dir() else [path]
    if not files:
        raise SetupError(f"{path} holds no .json file.")
    return files


def _parse_extra_body(text: str | None) -> Json:
    try:
        fields = msgspec.json.decode(text or "{}", type=Json)
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        raise SetupError(f"--extra-body is not a JSON object: {error}.") from error
    for name, (harmless, reason) in _FIXED_FIELDS.items():
        if name in fields and fields[name] not in harmless:
            raise SetupError(f"--extra-body may not change {name}: {reason}.")
    return fields


def _recorded_flags(options: BenchOptions, extra_body: Json) -> Json:
    values = {name: getattr(options, name) for name in sorted(_RECORDED)}
    if extra_body:  # It may hold a key or a prompt, and a digest is enough to tell runs apart.
        digest = hashlib.sha256(msgspec.json.encode(extra_body, order="sorted")).hexdigest()
        values["extra_body"] = f"#{digest[:6]}"
    return {
        name: value.name if isinstance(value, Path) else value
        for name, value in values.items()
        if value != getattr(BenchOptions, name)
    }


def _result_path(options: BenchOptions) -> Path | None:
    if not (options.result_filename or options.result_dir):
        return None
    label = re.sub(r"[^\w.-]+", "-", options.label or "bench")
    # The time comes first, so that a folder lists its runs in the order in which they were made.
    name = options.result_filename or f"{datetime.now():%Y%m%d-%H%M%S-%f}-{label[:60]}.json"
    path = Path(options.result_dir or "", name)
    check_writable(path, unless=options.dataset_path)
    return path

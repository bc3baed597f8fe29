"""`baton simulate`: many seeds on all cores, or one with its trace."""

from collections import Counter
from concurrent.futures import ProcessPoolExecutor

from rich.console import Console
from rich.progress import track

from baton.sim.simulation import Result, simulate

_TRACE_TAIL = 40
_SEEDS_PER_TASK = 10


def replay(seed: int) -> bool:
    result = simulate(seed, traced=True)
    print(*result.trace, sep="\n")
    print(_verdict(result))
    return result.violation is None


def sweep(seeds: range, num_processes: int | None) -> bool:
    """Stops at the first seed that fails, and shows how it ended."""
    counts: Counter[str] = Counter()
    console = Console(stderr=True)
    with ProcessPoolExecutor(num_processes) as pool:
        results = pool.map(simulate, seeds, chunksize=_SEEDS_PER_TASK)
        quiet = not console.is_terminal
        for result in track(results, "Simulating", len(seeds), console=console, disable=quiet):
            counts += result.counts
            if result.violation:
                pool.shutdown(cancel_futures=True)
                print(*simulate(result.seed, traced=True).trace[-_TRACE_TAIL:], sep="\n")
                print(_verdict(result))
                print(f"For the whole trace: baton simulate --seed {result.seed}")
                return False
    for name, count in sorted(counts.items()):
        print(f"{count:>12,} {name}")
    print(f"{len(seeds):,} seeds, no violation.")
    return True


def _verdict(result: Result) -> str:
    return f"Seed {result.seed}: {result.violation or 'no violation'}."

"""`baton simulate`: many seeds on all cores, or one with its trace."""

from collections import Counter

from baton.sim.parallel import simulate_each
from baton.sim.simulation import Result, simulate

_TRACE_TAIL = 40


def replay(seed: int) -> bool:
    result = simulate(seed, traced=True)
    print(*result.trace, sep="\n")
    print(_verdict(result))
    return result.violation is None


def sweep(seeds: range, num_processes: int | None) -> bool:
    """Stops at the first seed that fails, and shows how it ended."""
    counts: Counter[str] = Counter()
    with simulate_each(simulate, seeds, num_processes) as results:
        for result in results:
            counts += result.counts
            if result.violation:
                break
    if result.violation:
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

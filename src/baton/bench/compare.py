"""Sets runs side by side. Runs of one label, workload and set of flags count as repeats."""

from dataclasses import dataclass
from statistics import median

from baton.bench.results import Run
from baton.bench.summary import Summary, summarize

_PER_SERVER = ("model", "extra_body")  # These may differ between servers doing the same work.


@dataclass(frozen=True)
class Repeats:
    label: str
    summaries: list[Summary]

    @property
    def num_failed(self) -> int:
        return sum(summary.failed for summary in self.summaries)

    def values(self, name: str) -> list[float]:
        """One figure, such as `output_throughput` or `ttft p50`, from each run that has it."""
        latency, _, statistic = name.rpartition(" ")
        holders = (s.latency_ms[latency] if latency else s for s in self.summaries)
        values = (getattr(holder, statistic) for holder in holders if holder)
        return [value for value in values if value is not None]

    def median(self, name: str) -> float | None:
        values = self.values(name)
        return median(values) if values else None


def group_runs(runs: list[Run]) -> dict[str, list[Repeats]]:
    """By workload. Workloads and labels keep the order in which they first appear."""
    labels = list(dict.fromkeys(run.label for run in runs))
    groups: dict[str, dict[str, Repeats]] = {run.workload: {} for run in runs}
    for run in sorted(runs, key=lambda run: labels.index(run.label)):
        label = _full_label(run, runs)
        repeats = groups[run.workload].setdefault(label, Repeats(label, []))
        repeats.summaries.append(summarize(run))
    return {workload: list(group.values()) for workload, group in groups.items()}


def _full_label(run: Run, runs: list[Run]) -> str:
    """The run's label, plus the settings in which it differs from other runs of its workload."""
    rivals = [other for other in runs if other.workload == run.workload]
    namesakes = [other for other in rivals if other.label == run.label]

    def differs(name: str, value: object) -> bool:
        others = namesakes if name in _PER_SERVER else rivals
        return any(_settings(other).get(name) != value for other in others)

    words = [
        f"--{name.replace('_', '-')}" + ("" if value is True else f" {value}")
        for name, value in _settings(run).items()
        if differs(name, value)
    ]
    return " ".join([run.label, *words]) + " (interrupted)" * run.interrupted


def _settings(run: Run) -> dict[str, object]:
    return {"model": run.model} | {name: v for name, v in run.flags.items() if name != "seed"}

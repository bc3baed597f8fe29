"""From timings to figures, medians, the file and the plot."""

import json

import pytest

from baton.bench.compare import group_runs
from baton.bench.plot import draw_runs
from baton.bench.results import Run, Sample, read_runs, write_runs
from baton.bench.summary import Spread, percentile, summarize
from baton.errors import SetupError


def sample(*chunks_ms, **fields):
    counts = {"max_tokens": 9, "prompt_tokens": 10, "output_tokens": len(chunks_ms)}
    return Sample(sent_s=0, chunks_ms=list(chunks_ms), **counts | fields)


def run(*samples, **fields):
    names = {"label": "a", "workload": "batch", "url": "", "model": "m", "date": ""}
    return Run(requests=list(samples or [sample(1, 2)]), **names | {"duration_s": 2} | fields)


def test_figures_leave_out_failures_and_the_disturbances_latencies():
    summary = summarize(
        run(
            sample(100, 110, 130),
            sample(300, 390, output_tokens=4),
            sample(1, 2, error="Lost."),
            sample(9000, is_measured=False),
            targets_ms={"ttft": 300, "itl": 50},
        )
    )
    assert (summary.completed, summary.failures) == (3, {"Lost.": 1})
    assert (summary.output_throughput, summary.total_token_throughput) == (4, 19)
    assert summary.latency_ms == {
        "ttft": Spread(200, 300, 300, 300, 300),
        "itl": Spread(40, 20, 90, 90, 90),
        "tpot": Spread(22.5, 30, 30, 30, 30),
        "e2el": Spread(260, 390, 390, 390, 390),
    }
    assert (summary.request_goodput, summary.attainment) == (0.5, 1 / 3)


def test_a_percentile_is_a_value_that_was_seen():
    assert [percentile(list(range(200)), p) for p in (50, 90, 99, 100)] == [100, 180, 198, 199]


def test_repeats_give_the_median_of_each_figure():
    runs = [
        run(sample(50, 60), duration_s=1, flags={"seed": 1}),
        run(label="b"),
        run(sample(10, 11), sample(error="Lost."), duration_s=2),
        run(sample(90, 95), duration_s=20),
    ]
    a, b = group_runs(runs)["batch"]
    assert (a.label, b.label, a.num_failed) == ("a", "b", 1)
    assert [a.median(name) for name in ("output_throughput", "ttft p50", "itl p99")] == [1, 50, 5]
    assert a.median("request_goodput") is None


def test_unlike_runs_never_share_a_median():
    runs = [run(flags={"request_rate": rate, "num_prompts": 9}) for rate in (1, 2, 1)]
    flags = {"num_prompts": 9}
    runs += [run(label="b", flags=flags), run(label="b", flags=flags, interrupted=True)]
    runs += [run(label="c", flags=flags), run(label="c", flags=flags, model="n")]
    assert [(r.label, len(r.summaries)) for r in group_runs(runs)["batch"]] == [
        ("a --request-rate 1", 2),
        ("a --request-rate 2", 1),
        ("b", 1),
        ("b (interrupted)", 1),
        ("c --model m", 1),
        ("c --model n", 1),
    ]


def test_servers_under_unlike_loads_do_not_pass_for_rivals():
    runs = [
        run(flags={"max_concurrency": 64, "num_prompts": 9, "extra_body": "#1"}),
        run(label="b", model="n", flags={"max_concurrency": 1, "num_prompts": 9}),
    ]
    labels = [repeats.label for repeats in group_runs(runs)["batch"]]
    assert labels == ["a --max-concurrency 64", "b --max-concurrency 1"]


def test_the_plot_draws_medians_and_shows_failures():
    runs = [run(duration_s=seconds) for seconds in (0.1, 0.5, 2)]
    runs += [run(sample(error="Lost."), label="b"), run(workload="long", label="b")]
    panels = draw_runs(runs).axes
    assert len(panels) == 8
    assert [bar.get_width() for bar in panels[0].patches] == [4, 0]
    assert [name.get_text() for name in panels[0].get_yticklabels()] == ["a", "b (1 failed)"]
    assert panels[0].patches[1].get_facecolor() == panels[4].patches[0].get_facecolor()


def test_the_file_has_a_version_and_a_newer_one_is_refused(tmp_path):
    path = tmp_path / "results.json"
    write_runs(path, [run()])
    assert read_runs(path) == [run()]
    saved = json.loads(path.read_text())
    assert (saved["format"], saved["version"]) == ("baton-bench", 1)
    path.write_text(json.dumps(saved | {"version": 2}))
    with pytest.raises(SetupError, match=r"version 2 .* Upgrade Baton"):
        read_runs(path)
    path.write_text("{}")
    with pytest.raises(SetupError, match="is not a result of baton bench"):
        read_runs(path)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-32"])
def test_results_open_after_an_editor_has_saved_them(tmp_path, encoding):
    write_runs(path := tmp_path / "results.json", [run()])
    path.write_text(path.read_text(), encoding)
    assert read_runs(path) == [run()]


@pytest.mark.parametrize("number", ["NaN", "Infinity", "1e999"])
def test_a_number_that_is_not_finite_is_refused(tmp_path, number):
    write_runs(path := tmp_path / "results.json", [run()])
    path.write_text(path.read_text().replace('"client_cpu_s":0.0', f'"client_cpu_s":{number}'))
    with pytest.raises(SetupError, match=f"{number} is not a finite number"):
        read_runs(path)

"""What the dashboard reads: timelines, and the figures of the last minutes."""

from types import SimpleNamespace

from baton.server import activity
from baton.sim.scenario import make_generation
from tests.client import completion, token_prompt


async def test_a_timeline_puts_both_workers_on_the_gateways_clock(servers):
    gateway = await servers.cluster()
    body, headers = completion(token_prompt(100), 5), {"X-Request-Id": "job/1"}
    reply = await gateway.post("/v1/completions", body, headers=headers)
    await gateway.idle()
    _, found = await gateway.call("GET", "/requests/job/1")
    assert (await gateway.call("GET", f"/requests/{reply['id']}"))[1] == found
    assert (found["id"], found["outcome"]) == (reply["id"], "length")
    assert found["usage"] == {"prompt": 100, "cached": 0, "output": 5}
    spans = {timeline["worker"]: timeline["spans"] for timeline in found["timelines"]}
    phases = {worker: [span["phase"] for span in own] for worker, own in spans.items()}
    assert phases == {
        "decode-0": ["waiting", "receiving", "ready", "running"],
        "prefill-0": ["waiting", "running", "sending"],
    }
    receiving, computing = spans["decode-0"][1], spans["prefill-0"][1]
    assert receiving["start_s"] - 1e-5 <= computing["start_s"] < computing["end_s"]
    assert computing["end_s"] < receiving["end_s"] < found["ttft_s"] <= found["duration_s"]
    assert (await gateway.call("GET", "/requests/job"))[0] == 404


async def test_only_the_dashboards_files_are_open_and_only_on_a_gateway(servers):
    worker = await servers.worker("decode", api_key="key")
    gateway = await servers.gateway(worker, api_key="key")
    statuses = {"/": 200, "/dashboard/main.js": 200, "/dashboard/live": 401, "/requests/a": 401}
    for path, status in statuses.items():
        async with gateway.http.get(path, headers={"Authorization": ""}) as response:
            assert response.status == status, path
    assert (await gateway.call("GET", "/dashboard/..%2Fhttp.py"))[0] == 404
    assert (await worker.call("GET", "/"))[0] == 404


def test_the_history_has_an_entry_for_each_interval_and_is_bounded(monkeypatch):
    clock = SimpleNamespace(monotonic=lambda: now)
    monkeypatch.setattr(activity, "time", clock)
    now, generation = 100.0, make_generation("a", [1] * 50, 4)
    recent = activity.Activity()
    recent.count_tokens(generation, 1, 0.5, is_first=True)
    for gap_s in (0.01, 0.09, 0.02):
        recent.count_tokens(generation, 1, gap_s, is_first=False)
    assert recent.history() == []
    now += 3 * activity.INTERVAL_S
    busy, *idle = recent.history()
    assert busy == {
        "prompt_tokens_per_s": 25,
        "output_tokens_per_s": 2,
        "ttft_s": {"p50": 0.5, "p99": 0.5},
        "itl_s": {"p50": 0.02, "p99": 0.09},
    }
    assert [(i["output_tokens_per_s"], i["itl_s"]) for i in idle] == [(0, None)] * 2
    now += 1e6
    assert recent.history() == idle[:1] * 150

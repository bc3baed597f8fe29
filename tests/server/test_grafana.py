"""The queries of the Grafana dashboard name only what a gateway's /metrics has."""

import json
import re
from collections import defaultdict
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.client import token_prompt

DASHBOARD = json.loads((Path(__file__).parents[2] / "deploy/grafana.json").read_text())
VARIABLES = DASHBOARD["templating"]["list"]

SELECTOR = re.compile(r"(\w+:\w+)(?:\{(.*?)\})?")
MATCHER = re.compile(r'(\w+)!?="(.*?)"')
GROUPING = re.compile(r"\bby \((.*?)\)")
WORDS = {"count", "histogram_quantile", "increase", "max", "or", "rate", "sum", "vector"}


@pytest.fixture
async def exported(servers):
    """For each metric, the values of each of its labels."""
    gateway = await servers.cluster()
    await gateway.generate(token_prompt(100))
    async with gateway.http.get("/metrics") as response:
        families = text_string_to_metric_families(await response.text())
    metrics = defaultdict(lambda: defaultdict(set))
    for sample in (sample for family in families for sample in family.samples):
        for label, value in (sample.labels | {"job": "baton"}).items():  # Prometheus adds the job.
            metrics[sample.name][label].add(value)
    return metrics


def find_faults(query, legend, exported):
    """It knows only the PromQL that the dashboard uses, and calls anything else a fault."""
    groupings = [set(labels.split(", ")) for labels in GROUPING.findall(query)]
    in_legend = set(re.findall(r"\{\{(.*?)\}\}", legend))
    for name, matchers in SELECTOR.findall(query):
        if name not in exported:
            yield f"There is no metric {name}."
            continue
        labels = exported[name]
        for label in in_legend.union(*groupings, dict(MATCHER.findall(matchers))) - set(labels):
            yield f"{name} has no label {label}."
        for label, value in MATCHER.findall(matchers):
            if label in labels and value not in labels[label] and not value.startswith("$"):
                yield f"{name} has no {label} {value}."
        if MATCHER.sub("", matchers).strip(","):
            yield f"The matchers {matchers} are not understood."
    if not all(in_legend <= grouping for grouping in groupings):
        yield "The legend has a label that the query drops."
    rest = GROUPING.sub("", SELECTOR.sub("", query)).replace("[$__rate_interval]", "")
    for word in set(re.findall(r"[A-Za-z_]\w*", rest)) - WORDS:
        yield f"The word {word} is not understood."
    for name in set(re.findall(r"\$(?!__)(\w+)", query)) - {one["name"] for one in VARIABLES}:
        yield f"There is no variable {name}."


async def test_every_query_names_metrics_and_labels_that_exist(exported):
    queries = [
        (target["expr"], target.get("legendFormat", ""))
        for top in DASHBOARD["panels"]
        for panel in [top, *top.get("panels", [])]  # A row that is folded holds its panels.
        if panel["type"] != "row"
        for target in panel["targets"]
    ]
    for variable in (variable for variable in VARIABLES if variable["type"] == "query"):
        selector, label = re.fullmatch(r"label_values\((.*), (\w+)\)", variable["query"]).groups()
        queries.append((f"count by ({label}) ({selector})", ""))
    assert all(SELECTOR.search(query) for query, _ in queries)
    assert [fault for one in queries for fault in find_faults(*one, exported)] == []


@pytest.mark.parametrize(
    ("query", "legend", "fault"),
    [
        ("baton:worker_on", "", "There is no metric baton:worker_on."),
        ("sum(worker_up)", "", "The word worker_up is not understood."),
        ('baton:up{worker="a"}', "", "baton:up has no label worker."),
        ('baton:up{role="encode"}', "", "baton:up has no role encode."),
        ('baton:up{role=~"d.*"}', "", 'The matchers role=~"d.*" are not understood.'),
        ('baton:up{role="$role"}', "", "There is no variable role."),
        ("sum by (worker) (baton:up)", "", "baton:up has no label worker."),
        ("baton:up", "{{worker}}", "baton:up has no label worker."),
        ("sum by (job) (baton:up)", "{{role}}", "The legend has a label that the query drops."),
    ],
)
def test_the_check_finds_a_wrong_query(query, legend, fault):
    exported = {"baton:up": {"role": {"decode"}, "job": {"baton"}}}
    assert list(find_faults(query, legend, exported)) == [fault]

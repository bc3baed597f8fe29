"""The pods of deploy/kubernetes.yaml, as processes on loopback."""

import signal
from contextlib import ExitStack
from pathlib import Path

import yaml

from baton.settings.sources import load_configuration
from tests.client import Client, completion, eventually, token_prompt
from tests.forked import Command

MANIFEST = Path(__file__).parents[2] / "deploy/kubernetes.yaml"
OBJECTS = list(yaml.safe_load_all(MANIFEST.read_text()))
(SETTINGS,) = (o["data"]["baton.yaml"] for o in OBJECTS if o["kind"] == "ConfigMap")
SETS = {
    o["metadata"]["name"]: o["spec"] for o in OBJECTS if o["kind"] in ("StatefulSet", "Deployment")
}
SERVICES = {o["metadata"]["name"]: o["spec"] for o in OBJECTS if o["kind"] == "Service"}
PODS = {name.removeprefix("baton-"): spec["template"]["spec"] for name, spec in SETS.items()}
CONTAINERS = {role: pod["containers"][0] for role, pod in PODS.items()}


async def probe(url, role):
    """The statuses for start-up, liveness and readiness. A kubelet has no key."""
    async with Client(url) as client:
        statuses = []
        for kind in ("startup", "liveness", "readiness"):
            async with client.http.get(CONTAINERS[role][f"{kind}Probe"]["httpGet"]["path"]) as got:
                statuses.append(got.status)
        return statuses


def test_the_pods_agree_with_the_settings_file(tmp_path):
    (file := tmp_path / "baton.yaml").write_text(SETTINGS)
    settings = load_configuration({}, [], file, {}).shared
    for role, container in CONTAINERS.items():
        assert container["ports"] == [{"name": "http", "containerPort": settings.port}]
        wait_s = (
            int(container["lifecycle"]["preStop"]["exec"]["command"][1])
            if "lifecycle" in container
            else 0
        )
        assert PODS[role]["terminationGracePeriodSeconds"] > wait_s + settings.shutdown_timeout
    for role in ("prefill", "decode"):
        service, liveness = SERVICES[f"baton-{role}"], CONTAINERS[role]["livenessProbe"]
        assert f"--{role}=dns+http://baton-{role}:{settings.port}" in CONTAINERS["gateway"]["args"]
        assert (service["clusterIP"], service["publishNotReadyAddresses"]) == ("None", True)
        assert service["selector"] == SETS[f"baton-{role}"]["template"]["metadata"]["labels"]
        assert liveness["periodSeconds"] * liveness["failureThreshold"] >= settings.load_timeout
    assert SETS["baton-gateway"]["replicas"] == 2


async def test_the_pods_start_answer_their_probes_and_drain(tiny_model, tmp_path, monkeypatch):
    (tmp_path / "baton.yaml").write_text(SETTINGS)
    secret = {"CLUSTER_SECRET": "secret", "API_KEY": "api", "ADMIN_KEY": "admin"}
    here = {"MODEL": tiny_model, "HOST": "127.0.0.1", "DEVICE": "cpu", "THREADS": 1}
    for name, value in (secret | here | {"KV_CACHE_MEMORY": "16MiB"}).items():
        monkeypatch.setenv(f"BATON_{name}", str(value))
    with ExitStack() as stack:

        def start(role, urls=None):
            words = []
            for word in CONTAINERS[role]["args"]:
                flag, _, value = word.partition("=")
                own = (
                    f"{flag}=dns+{urls[flag[2:]].replace('127.0.0.1', 'localhost')}"
                    if value.startswith("dns+")
                    else word
                )
                words.append(own.replace("/etc/baton", str(tmp_path)))
            return stack.enter_context(Command(*words))

        workers = {role: start(role) for role in ("prefill", "decode")}
        urls = {role: await command.url() for role, command in workers.items()}
        gateway = start("gateway", urls)
        urls["gateway"] = await gateway.url()
        client = Client(urls["gateway"], "api")
        async with client:
            await client.until(lambda states: len(states) == 2)
            for route in ("/pause", "/resume"):
                await client.post(route, headers={"Authorization": "Bearer admin"})
                for role, url in urls.items():
                    assert await probe(url, role) == [200, 200, 200]
            stream = await client.stream(completion(token_prompt(300), 500)).started()
            for command in workers.values():
                command.process.send_signal(signal.SIGTERM)
            assert (await stream.finished()).ending == "length"
            assert [await command.exit_status() for command in workers.values()] == [0, 0]

        async def is_alive_but_not_ready():
            return await probe(urls["gateway"], "gateway") == [200, 200, 503]

        await eventually(is_alive_but_not_ready)
        gateway.process.send_signal(signal.SIGTERM)
        assert await gateway.exit_status() == 0

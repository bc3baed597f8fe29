"""Two gateways in front of the same workers, and workers that DNS names."""

import socket
from urllib.parse import urlsplit

from baton.server import discovery
from baton.transport.listener import bind
from tests.client import Client, eventually
from tests.server.test_adapters import load
from tests.tiny import write_adapter


async def models_of(client):
    return [card["id"] for card in (await client.call("GET", "/v1/models"))[1]["data"]]


async def until(client, wanted):
    """Waits until the gateway lists these statuses, by URL."""

    async def probe():
        listed = (await client.call("GET", "/workers"))[1]["workers"]
        return {worker["url"]: worker["status"] for worker in listed} == wanted

    await eventually(probe)


async def test_an_adapter_is_loaded_and_unloaded_on_every_gateway(servers, tiny_model, tmp_path):
    write_adapter(tmp_path, tiny_model)
    worker = await servers.worker("decode")
    first, second = await servers.gateway(worker), await servers.gateway(worker)
    assert (await load(first, "law", tmp_path))[0] == 200
    expected = await first.generate([5, 6], model="law")
    late = await servers.gateway(worker)
    assert [await own.generate([5, 6], model="law") for own in (second, late)] == [expected] * 2
    # A script may repeat each call on each gateway, but not on one.
    for route, statuses in (("load", [200, 400]), ("unload", [200, 404])):
        assert [(await load(second, "law", tmp_path, route))[0] for _ in range(2)] == statuses
    await first.state()
    assert await models_of(first) == ["tiny"]
    assert (await load(first, "law", tmp_path, "unload"))[0] == 200


async def test_a_paused_gateway_is_ready_but_not_healthy(servers):
    worker = await servers.worker("decode")
    first, second = await servers.gateway(worker), await servers.gateway(worker)
    await first.post("/pause")
    assert (await second.state())["gateway"]["paused"]
    assert [(await second.call("GET", path))[0] for path in ("/health", "/ready")] == [503, 200]
    metrics = await second.metrics()
    assert [metrics(f"baton:{n}") for n in ("paused", "pauses_total", "worker_paused")] == [1] * 3
    await second.post("/resume")
    assert not (await first.state())["gateway"]["paused"] and await first.is_healthy()


async def test_a_drain_is_undone_through_another_gateway(servers):
    worker = await servers.worker("decode")
    first, second = await servers.gateway(worker), await servers.gateway(worker)
    assert (await first.call("DELETE", "/workers/decode-0"))[1]["status"] == "removed"
    await until(second, {})
    status, answer = await second.call("POST", "/workers", {"role": "decode"})
    assert status == 400 and "Only `baton serve`" in answer["error"]["message"]
    await second.post("/workers", {"url": worker.url})
    await until(second, {worker.url: "serving"})


async def test_workers_come_and_go_with_their_addresses(servers, monkeypatch, caplog):
    first = await servers.worker("decode")
    port = urlsplit(first.url).port
    with bind("127.0.0.2", port) as sock:
        second = await servers.worker("decode", sock=sock)
        answers, look_up = [socket.gaierror(socket.EAI_NONAME, "Unknown")], socket.getaddrinfo

        def getaddrinfo(host, *arguments, **options):
            if host != "workers.test":
                return look_up(host, *arguments, **options)
            if isinstance(answers[-1], OSError):
                raise answers[-1]
            return [found for own in answers[-1] for found in look_up(own, *arguments, **options)]

        monkeypatch.setattr(socket, "getaddrinfo", getaddrinfo)
        monkeypatch.setattr(discovery, "INTERVAL_S", 0.01)
        name = Client(first.url)
        name.url = f"dns+http://workers.test:{port}"
        servers._roles[name.url] = "decode"
        async with name:
            gateway = await servers.gateway(name)
        assert not await gateway.is_healthy()
        answers.append(["127.0.0.1", "127.0.0.2"])
        await until(gateway, {first.url: "serving", second.url: "serving"})

        answers.append(socket.gaierror(socket.EAI_AGAIN, "DNS is down"))

        async def has_noticed():
            return "DNS is down" in caplog.text

        await eventually(has_noticed)
        assert len(await gateway.workers()) == 2
        answers.append(["127.0.0.2"])
        await until(gateway, {second.url: "serving"})
        assert (await gateway.generate([5, 6]))["finish_reason"] == "length"
        await servers.close()

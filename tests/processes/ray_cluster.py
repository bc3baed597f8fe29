"""Serves from a Ray cluster of two nodes, and kills one. `test_ray.py` runs this in isolation."""

import asyncio
import os
import signal
import socket
import sys
from pathlib import Path

import psutil
import ray
from ray.cluster_utils import Cluster
from ray.util.placement_group import placement_group, remove_placement_group

from tests.client import completion, eventually, token_prompt
from tests.commands import is_running, serve
from tests.machine import MIB, Machine

NODE = {"num_cpus": 3, "object_store_memory": 80 << 20}
FLAGS = ("--distributed-executor-backend", "ray", "--set", "decode.tensor_parallel_size=2")


async def outlives(client, fault):
    """The decode worker's limits before and after the fault."""
    body = completion(token_prompt(100), 400)
    expected = (await client.post("/v1/completions", body))["choices"][0]["token_ids"]
    before = (await client.idle())["decode-0"]
    stream = client.stream(body)
    await stream.started()
    await client.post("/pause_generation", {"mode": "in_place"})
    assert len(stream.token_ids) < len(expected)
    await asyncio.to_thread(fault, before["pid"])
    await client.post("/continue_generation")
    await stream.finished()
    assert stream.token_ids == expected
    after = await client.idle()
    assert sorted(after) == ["decode-0", "prefill-0"]
    assert after["decode-0"]["pid"] != before["pid"]
    await client.generate(token_prompt(100, before["pid"]))
    assert (await client.idle())["decode-0"]["handoffs"]["completed"]
    return before["limits"], after["decode-0"]["limits"]


async def main(model, cluster, head):
    ray.init(address=cluster.address)
    blocker = placement_group([{"CPU": 3}])  # At first, only the second node has room.
    await blocker.ready()
    os.environ.update(Machine(Path.home() / "second", 3072 * MIB).environ)
    second = cluster.add_node(**NODE)
    os.environ["RAY_ADDRESS"] = cluster.address
    async with serve(model, *FLAGS) as (command, client):
        remove_placement_group(blocker)
        first, moved = await outlives(
            client, lambda pid: cluster.remove_node(second, allow_graceful=False)
        )
        assert moved["num_kv_blocks"] < first["num_kv_blocks"], "The head has less memory"
        head.set_available(1 * MIB)
        _, restarted = await outlives(client, lambda pid: os.kill(pid, signal.SIGSTOP))
        assert restarted == moved
        workers = [psutil.Process(worker["pid"]) for worker in (await client.idle()).values()]
        command.process.send_signal(signal.SIGTERM)
        assert await command.exit_status() == 0

        async def is_all_given_back():
            return ray.available_resources().get("CPU") == 3 and not any(map(is_running, workers))

        await eventually(is_all_given_back)
        print(command.output)


if __name__ == "__main__":
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "Ray must see loopback alone"
    head = Machine(Path.home() / "head", 2048 * MIB)
    os.environ.update(head.environ)
    cluster = Cluster(initialize_head=True, head_node_args=NODE | {"include_dashboard": False})
    asyncio.run(main(sys.argv[1], cluster, head))
    ray.shutdown()  # First: a driver whose node goes exits with an error.
    cluster.shutdown()

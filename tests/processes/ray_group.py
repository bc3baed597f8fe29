"""Serves from an expert-parallel group on Ray. `test_ray.py` runs this in isolation."""

import asyncio
import os
import signal
import socket
import sys

from ray.cluster_utils import Cluster

from tests.client import completion, token_prompt
from tests.commands import serve

NODE = {"num_cpus": 2, "object_store_memory": 80 << 20, "include_dashboard": False}
FLAGS = ("--distributed-executor-backend", "ray", "--num-prefill", 0, "-dp", 2, "-ep")


async def main(model, other_weights):
    async with serve(model, *FLAGS, "--kv-cache-memory", "16MiB") as (command, client):
        body = completion(token_prompt(100), 400)
        expected = (await client.post("/v1/completions", body))["choices"][0]["token_ids"]
        before = await client.idle()
        stream = await client.stream(body).started()
        os.kill(before["decode-1"]["pid"], signal.SIGKILL)
        assert len(stream.token_ids) < len(expected)
        assert (await stream.finished()).token_ids == expected
        after = await client.idle()
        assert all(after[id]["pid"] != before[id]["pid"] for id in ("decode-0", "decode-1"))
        rolled = await client.post("/update_weights_from_disk", {"model_path": other_weights})
        await client.call("DELETE", "/workers/decode-0")
        assert await client.workers() == {}
        await client.post("/workers", {"id": "decode-1"})
        versions = [worker["version"] for worker in (await client.idle()).values()]
        assert versions == [rolled["system_fingerprint"]] * 2 != [after["decode-0"]["version"]] * 2
        print(command.output)


if __name__ == "__main__":
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "Ray must see loopback alone"
    cluster = Cluster(initialize_head=True, head_node_args=NODE)
    os.environ["RAY_ADDRESS"] = cluster.address
    asyncio.run(main(*sys.argv[1:]))
    cluster.shutdown()

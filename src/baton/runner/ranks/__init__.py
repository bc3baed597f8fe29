"""One worker on several processes, for tensor and pipeline parallelism.

Rank 0 has the engine, and every other rank (a follower) does what rank 0 tells it. Each follower
has three TCP connections to rank 0:

- On `steps`, rank 0 sends each batch in order, and the follower sends heartbeats and failures.
- On `calls`, rank 0 makes requests that must not wait behind a step, such as an offload of KV. The
  follower answers each one.
- On `transfers`, rank 0 passes on what the engine decides about handoffs. The follower reads its
  own share of the KV from the peer, and reports when each read has ended.

Activations go directly between the ranks, over gloo or NCCL. A group does not recover: when one
rank fails, all are killed, the worker exits, and the gateway resumes its streams elsewhere.

    hosts.py        starts the followers' processes (an interface)
    joining.py      connects and authenticates the followers
    group.py        sends them steps and calls
    monitor.py      notices a follower that fails, exits or falls silent
    blame.py        names the rank that is stuck, when a step does not end
    follower.py     does a follower's work
    collectives.py  exchanges tensors
    exchange.py     exchanges rows with the other workers that hold experts
    transfers.py    passes handoffs on to the followers
"""

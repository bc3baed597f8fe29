"""Moves KV from a prefill worker's pool into a decode worker's.

The core decides what is read and when it counts (`core/engine/receiver.py`). This package only
carries out the reads, on threads of its own. Every rank has an `Endpoint`, which lets peers read
its pool and reads its own share of a chunk from whichever of the peer's ranks have it.

    pages.py      describes a pool as pages of raw memory
    pieces.py     matches the pages of two pools, which may be laid out differently
    endpoint.py   carries out the core's effects for one rank
    interface.py  says what a transport must do
    tcp.py        is the default transport
    doors.py      takes the connections that TCP readers dial
    nixl.py       is the transport for RDMA
"""

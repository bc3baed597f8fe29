"""The shells that connect the core to sockets, clocks and threads."""

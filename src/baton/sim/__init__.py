"""A whole cluster on a virtual clock, driving the same core as the server."""

"""A worker's state machine. It admits requests, plans steps, and hands off KV."""

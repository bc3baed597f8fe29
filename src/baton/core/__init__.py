"""The decisions, with no I/O, clock, thread or random source: events in, effects out."""

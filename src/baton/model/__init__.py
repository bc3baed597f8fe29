"""Checkpoints and the one decoder definition. Nothing here knows about requests."""

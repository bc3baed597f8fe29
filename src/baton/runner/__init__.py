"""Runs each of the engine's steps on the model, and returns the sampled tokens."""

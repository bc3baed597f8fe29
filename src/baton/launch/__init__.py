"""Starts and supervises processes."""

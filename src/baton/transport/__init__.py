"""Frames and bytes between processes, with no policy."""

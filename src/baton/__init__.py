"""Baton: an LLM server that runs prefill and decode on separate workers."""

"""Qwen3.5 with its vision tower. Baton serves the text model."""

from baton.model import multimodal

ARCHITECTURES = ("Qwen3_5ForConditionalGeneration",)

describe = multimodal.describe_text_model

"""Qwen3.5's mixtures of experts with their vision tower. Baton serves the text model."""

from baton.model import multimodal

ARCHITECTURES = ("Qwen3_5MoeForConditionalGeneration",)

describe = multimodal.describe_text_model

"""Gemma 3 with its vision tower. Baton serves the text model."""

from baton.model import multimodal

ARCHITECTURES = ("Gemma3ForConditionalGeneration",)

describe = multimodal.describe_text_model

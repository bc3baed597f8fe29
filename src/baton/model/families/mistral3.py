"""Mistral Small 3 and Ministral 3 with their vision tower. Baton serves the text model."""

from baton.model import multimodal

ARCHITECTURES = ("Mistral3ForConditionalGeneration",)

describe = multimodal.describe_text_model

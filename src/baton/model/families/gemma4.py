"""Gemma 4 with its vision and audio towers. Baton serves the text model."""

from baton.model import multimodal
from baton.model.families import gemma4_text

ARCHITECTURES = ("Gemma4ForConditionalGeneration",)
OPTIONS = gemma4_text.OPTIONS

describe = multimodal.describe_text_model

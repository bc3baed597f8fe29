"""Kimi K2.5 with its vision tower. Baton serves the text model."""

from dataclasses import replace

from baton.model import multimodal
from baton.model.builders import Config
from baton.model.families import deepseek_v3
from baton.model.spec import ModelSpec

ARCHITECTURES = ("KimiK25ForConditionalGeneration", "Kimi_K25ForConditionalGeneration")
OPTIONS = deepseek_v3.OPTIONS


def describe(config: Config) -> ModelSpec:
    spec = multimodal.describe_text_model(config)
    # When transformers saves the model, it renames the text's layers as if they were the tower's.
    renames = (*spec.names.renames, (r"^model\.blocks\.", "model.layers."))
    return replace(spec, names=replace(spec.names, renames=renames))

"""Finds the text model within a checkpoint that also has a vision or an audio tower."""

from dataclasses import replace

from baton.errors import Unsupported
from baton.model import families
from baton.model.builders import Config
from baton.model.spec import ModelSpec, TensorNames

# Published checkpoints have the first two prefixes, and transformers' modules have the third.
RENAMES = (
    (r"^language_model\.model\.", "model."),
    (r"^language_model\.lm_head\.", "lm_head."),
    (r"^model\.language_model\.", "model."),
)
TOWERS = (
    r"^(model\.)?(vision_tower|visual|audio_tower|embed_vision|embed_audio"
    r"|multi_modal_projector|mm_projector)\."
)


def describe_text_model(config: Config) -> ModelSpec:
    text = config.text_config
    if (family := families.find(text.model_type)) is None:
        raise Unsupported(f"a text model of type {text.model_type}")
    spec = family.describe(text)
    names = TensorNames((*RENAMES, *spec.names.renames), (TOWERS, *spec.names.unused))
    return replace(spec, names=names, tied_embeddings=config.tie_word_embeddings)

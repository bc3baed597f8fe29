"""Reads a config.json into a `ModelSpec`. What Baton does not implement is refused by name."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from transformers import AutoConfig

from baton.errors import SetupError, Unsupported
from baton.model import families
from baton.model.builders import drafters
from baton.model.checkpoint import Checkpoint
from baton.model.formats.scheme import read_scheme
from baton.model.spec import DrafterSpec, ModelSpec

# A checkpoint with one of these is refused, unless its family lists the option in `OPTIONS`.
_REFUSED_OPTIONS = {
    "kv_lora_rank": "latent attention",
    "dual_chunk_attention_config": "dual chunk attention",
    "attn_logit_softcapping": "soft-capped attention",
    "final_logit_softcapping": "soft-capped logits",
    "use_bidirectional_attention": "bidirectional attention",
    "rope_interleaved": "interleaved rotary positions",
    "per_layer_config": "options for single layers",
}


def read_config(checkpoint: Checkpoint) -> ModelSpec:
    raw = checkpoint.read_json("config.json")
    with _naming_faults(checkpoint):
        family = _find_family(raw)
        read_scheme(raw)
        model_type = getattr(family, "CONFIG_TYPE", raw["model_type"])
        return family.describe(AutoConfig.for_model(**raw | {"model_type": model_type}))


def read_eagle3(checkpoint: Checkpoint, target: ModelSpec) -> DrafterSpec:
    raw = checkpoint.read_json("config.json")
    with _naming_faults(checkpoint):
        if not drafters.is_eagle3(raw):
            raise SetupError("it is not an EAGLE-3 drafter.")
        return replace(drafters.eagle3(raw, target), source=checkpoint.name)


@contextmanager
def _naming_faults(checkpoint: Checkpoint) -> Iterator[None]:
    source = "metadata" if checkpoint.gguf else "config.json"
    try:
        yield
    except SetupError as error:
        raise SetupError(f"Cannot serve {checkpoint.name}: {error}") from None
    except KeyError as error:
        raise SetupError(f"The {source} of {checkpoint.name} lacks {error}.") from error
    except Exception as error:  # transformers' validators raise errors of their own kinds.
        cause = " ".join(str(error).split())
        raise SetupError(f"The {source} of {checkpoint.name} is invalid: {cause}") from error


def _find_family(raw: dict[str, Any]) -> families.Family:
    options = raw | (raw.get("text_config") or {})
    features = {name: feature for name, feature in _REFUSED_OPTIONS.items() if options.get(name)}
    if False in (raw.get("is_causal"), options.get("is_causal")):
        features["is_causal"] = "bidirectional attention"
    family, named = families.find(raw.get("model_type")), (raw.get("architectures") or [None])[0]
    if family is None or named not in (None, *family.ARCHITECTURES):
        kinds = f" ({', '.join(sorted(set(features.values())))})" if features else ""
        raise SetupError(
            f"architecture {named or raw.get('model_type')}{kinds} is not supported; Baton runs "
            f"the language models of these model types: {', '.join(families.NAMES)}."
        )
    for name, feature in features.items():
        if name not in getattr(family, "OPTIONS", ()):
            raise Unsupported(f"{name} ({feature})")
    return family

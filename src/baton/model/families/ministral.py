"""Ministral: Mistral, in which `layer_types` says which layers have the window."""

from baton.model.families import mistral

ARCHITECTURES = ("MinistralForCausalLM", "MistralForCausalLM")

describe = mistral.describe

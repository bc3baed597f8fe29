"""Tiny trained drafters: random ones with their oracles, and ones that are built to be right."""

import json
import re
import sys
from unittest.mock import MagicMock

import safetensors.torch
import torch
from transformers.modeling_layers import MtpModel

from tests.quantized import change_config
from tests.tiny import load_oracle, make_config, randomize, write_checkpoint
from tests.vocabulary import VOCAB_SIZE

DEEPSEEK_NAMES = {"post_norm": "shared_head.norm", "mtp_block.": ""}
QWEN_NAMES = {"enorm": "pre_fc_norm_embedding", "hnorm": "pre_fc_norm_hidden", "eh_proj": "fc"}
QWEN_NAMES |= {"post_norm": "norm", "mtp_block": "layers.0"}


def read_tensors(folder):
    return safetensors.torch.load((folder / "model.safetensors").read_bytes())


def write_tensors(folder, tensors):
    tensors = {name: tensor.clone() for name, tensor in tensors.items()}
    safetensors.torch.save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})


def write_mtp(folder, family, **overrides):
    """Write a checkpoint with an MTP layer. Returns transformers' model and its MTP model."""
    model = load_oracle(write_checkpoint(folder, family, **overrides))
    config = model.config.get_text_config()
    config.num_mtp_layers, config.mtp_mlp_layer_types, config.mlp_only_layers = 1, ["sparse"], []
    config.mtp_layer_types = getattr(config, "layer_types", [None])[-1:]
    mtp = MtpModel(model, 1).eval()
    randomize(mtp.layers, seed=1).bfloat16().float()  # Baton holds it in the model's dtype.
    is_qwen, tensors = family.startswith("qwen"), read_tensors(folder)
    prefix = "mtp." if is_qwen else f"model.layers.{config.num_hidden_layers}."
    for name, tensor in mtp.layers[0].state_dict().items():
        for theirs, published in (QWEN_NAMES if is_qwen else DEEPSEEK_NAMES).items():
            name = re.sub(f"^{theirs}", published, name)
        tensors[prefix + name] = tensor.bfloat16()
    if not is_qwen:
        change_config(folder, num_nextn_predict_layers=1)
        tensors[f"{prefix}embed_tokens.weight"] = tensors["model.embed_tokens.weight"]
        tensors[f"{prefix}shared_head.head.weight"] = tensors["lm_head.weight"]
    write_tensors(folder, tensors)
    return model, mtp


def write_eagle3(folder, layer_type="llama", layer_options=(), **options):
    """Write a drafter in the layout of the speculators library, and return that library's model."""
    sys.modules["speculators.train.data"] = MagicMock()  # Training needs many more packages.
    import speculators
    from speculators.proposals.greedy import GreedyTokenProposalConfig

    layer = make_config(layer_type, num_hidden_layers=1, **dict(layer_options))
    layer._attn_implementation = "eager"
    common = speculators.SpeculatorsConfig(
        algorithm="eagle3",
        proposal_methods=[GreedyTokenProposalConfig()],
        default_proposal_method="greedy",
        verifier=speculators.VerifierConfig(name_or_path=None, architectures=[]),
    )
    config = speculators.Eagle3SpeculatorConfig(
        transformer_layer_config=layer,
        speculators_config=common,
        **{"draft_vocab_size": 100} | options,
    )
    drafter = speculators.Eagle3DraftModel(config).eval()
    for tensor in randomize(drafter, seed=2).parameters():
        tensor.data = tensor.data.bfloat16().float()
    if drafter.d2t is not None:
        drafter.d2t.copy_(torch.arange(len(drafter.d2t)) + 5)  # Draft token i is token 2i + 5.
    drafter.save_pretrained(folder)
    return drafter


def convert_to_original(folder):
    """The first EAGLE-3 checkpoints have a flat config, a pickle, and no embedding of their own."""
    config = json.loads((folder / "config.json").read_text())
    flat = config["transformer_layer_config"] | {"draft_vocab_size": config["draft_vocab_size"]}
    (folder / "config.json").write_text(json.dumps(flat | {"architectures": ["LlamaForCausalLM"]}))
    tensors = {name.replace("layers.0", "midlayer"): t for name, t in read_tensors(folder).items()}
    del tensors["embed_tokens.weight"]
    torch.save(tensors, folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()


def write_right_mtp(folder):
    """A model of one layer, whose MTP layer is a copy that gets the next token's embedding alone.

    It computes what the model will, except that it never sees the first token.
    """
    write_checkpoint(
        folder, "deepseek_v3", torch.float32, num_hidden_layers=1, first_k_dense_replace=0
    )
    tensors = read_tensors(folder)
    embedding = tensors["model.embed_tokens.weight"]
    embedding /= 5 * embedding.square().mean(dim=1, keepdim=True).sqrt()
    own = {n.removeprefix("model.layers.0."): t for n, t in tensors.items() if "layers.0" in n}
    own["enorm.weight"] = own["hnorm.weight"] = torch.full((64,), 0.2)
    own["eh_proj.weight"] = torch.eye(64, 128)
    own["shared_head.norm.weight"] = tensors["model.norm.weight"]
    write_tensors(folder, tensors | {f"model.layers.1.{name}": t for name, t in own.items()})
    return {"model": str(folder), "speculative_method": "mtp"}


def write_right_eagle3(folder):
    """Likewise. The embedding is too small to matter in the residual stream, which lacks it."""
    model = write_checkpoint(folder / "model", dtype=torch.float32, num_hidden_layers=1)
    tensors, drafter = read_tensors(model), folder / "drafter"
    tensors["model.embed_tokens.weight"] /= 1000
    write_tensors(model, tensors)
    options = {"eagle_aux_hidden_state_layer_ids": [0, 1], "draft_vocab_size": VOCAB_SIZE}
    write_eagle3(drafter, norm_before_residual=True, **options)
    own = read_tensors(drafter) | {name.removeprefix("model."): t for name, t in tensors.items()}
    own["layers.0.hidden_norm.weight"].zero_()
    for name in (f"layers.0.self_attn.{kind}_proj.weight" for kind in "qkv"):
        own[name] = own[name].repeat(1, 2)
    write_tensors(drafter, own)
    return {"model": str(model), "speculative_model": str(drafter)}

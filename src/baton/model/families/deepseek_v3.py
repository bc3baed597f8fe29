"""DeepSeek-V3 and R1: latent attention, and the experts that GLM-4.5 has too."""

from baton.errors import Unsupported
from baton.model import builders as build
from baton.model.families import glm4_moe
from baton.model.part_specs import LatentSpec
from baton.model.rope import yarn_boost
from baton.model.spec import ModelSpec
from baton.model.tensor_specs import NormSpec, Split

ARCHITECTURES = ("DeepseekV3ForCausalLM",)
OPTIONS = ("kv_lora_rank",)

_INNER_EPS = 1e-6  # transformers uses this for the two inner norms, whatever the config says.


def describe(config: build.Config) -> ModelSpec:
    are_dense = [index < config.first_k_dense_replace for index in range(config.num_hidden_layers)]
    return glm4_moe.describe_with(config, [attention(config)] * len(are_dense), are_dense)


def attention(config: build.Config) -> LatentSpec:
    hidden, num_heads, bias = config.hidden_size, config.num_attention_heads, config.attention_bias
    rank, query_rank = config.kv_lora_rank, config.q_lora_rank
    plain, rotary, value = config.qk_nope_head_dim, config.qk_rope_head_dim, config.v_head_dim
    if rank % 2:
        raise Unsupported(f"kv_lora_rank {rank}, which is odd,")
    compression = {"self_attn.q_a_proj": query_rank} if query_rank else {}
    compression["self_attn.kv_a_proj_with_mqa"] = rank + rotary
    query = {
        "self_attn.q_b_proj" if query_rank else "self_attn.q_proj": num_heads * (plain + rotary)
    }
    rope, boost = config.rope_parameters, 1.0
    if rope.get("rope_type", "default") != "default" and rope.get("mscale_all_dim"):
        boost = yarn_boost(rope["factor"], rope["mscale_all_dim"])
    return LatentSpec(
        num_heads=num_heads,
        plain_dim=plain,
        rotary_dim=rotary,
        value_dim=value,
        compression=build.linear(compression, hidden, bias, Split.NOTHING),
        latent_norm=NormSpec("self_attn.kv_a_layernorm", rank, _INNER_EPS),
        query_norm=NormSpec("self_attn.q_a_layernorm", query_rank, _INNER_EPS)
        if query_rank
        else None,
        query=build.linear(query, query_rank or hidden, False, Split.OUTPUTS),
        expansion="self_attn.kv_b_proj",
        output=build.linear({"self_attn.o_proj": hidden}, num_heads * value, bias, Split.INPUTS),
        scale=(plain + rotary) ** -0.5 * boost**2,
        rope=build.rotation(config, rotary),
        pairs_neighbours=bool(config.rope_interleave),
    )

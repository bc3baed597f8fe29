import torch

from baton.cache_spec import CacheGroup, key_value_planes, latent_planes


def new_cache(kernels, shape, dtype, is_latent=False):
    """`shape` is layers, blocks, block size, KV heads and head_dim."""
    num_layers, num_blocks, block_size, num_heads, head_dim = shape
    name = str(dtype).removeprefix("torch.")
    planes = (
        latent_planes(head_dim, name) if is_latent else key_value_planes(num_heads, head_dim, name)
    )
    group = CacheGroup(planes, None, tuple(range(num_layers)))
    memory = kernels.new_memory(num_blocks, group.num_bytes * block_size)
    return kernels.view_cache(group, torch.unflatten(memory, 1, (num_layers, -1)).transpose(0, 1))

from baton.cache_spec import CacheGroup, key_value_planes


def new_cache(kernels, shape, dtype):
    """`shape` is layers, blocks, block size, KV heads and head_dim."""
    num_layers, num_blocks, block_size, num_heads, head_dim = shape
    planes = key_value_planes(num_heads, head_dim, str(dtype).removeprefix("torch."))
    group = CacheGroup(planes, None, tuple(range(num_layers)))
    return kernels.new_cache(group, num_blocks, block_size)

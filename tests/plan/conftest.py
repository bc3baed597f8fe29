import pytest

from baton.plan.profile import Capacity, Costs, Profile


@pytest.fixture
def profile():
    """A step takes 10 ms, and 1 ms for each row beyond the fourth."""
    capacity = Capacity(
        max_model_len=4096,
        max_num_seqs=16,
        max_num_batched_tokens=256,
        block_size=16,
        num_kv_blocks=4096,
        max_inflight_loads=4,
        max_queued_requests=1000,
        min_remote_tokens=64,
        queue_timeout=600,
        request_timeout=3600,
    )
    return Profile(
        format="baton-profile",
        version=1,
        model="some/model",
        kernels="cpu-avx2",
        date="2026-01-02T03:04:05+00:00",
        kv_bytes_per_token=1000,
        request_s=0.002,
        costs=Costs(step_s=0.01, row_s=[(4, 0.001)], pair_s=0, context_s=0, logit_row_s=0),
        prefill=capacity,
        decode=capacity,
    )

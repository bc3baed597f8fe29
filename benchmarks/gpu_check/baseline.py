"""transformers on the workload, stepped as `generate` steps it: not compiled, a growing cache."""

import inspect
import itertools
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from baton.kernels.weight import Weight
from benchmarks.gpu_check.ceilings import median_seconds
from benchmarks.gpu_check.workload import Timings, Workload

# cuDNN's attention plans anew for each length, so at each step, which would flatter Baton.
_ATTENTION = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class Baseline:
    """A model with random weights, which Baton then takes over as a `WeightSource`."""

    dtype = torch.bfloat16

    def __init__(self, workload: Workload, device: torch.device) -> None:
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(**workload.config)
        with device:
            self._model = transformers.AutoModelForCausalLM.from_config(config, dtype=self.dtype)
        self._model.eval().requires_grad_(False)
        self._workload, self._device = workload, device
        renamed = "cache" in inspect.signature(self._model.forward).parameters
        self._cache_argument = "cache" if renamed else "past_key_values"

    def leave_device(self) -> None:
        """Move the weights to the host, so that Baton starts on an empty card as a worker does."""
        self._model.cpu()
        torch.cuda.empty_cache()

    def __contains__(self, name: str) -> bool:
        return name in self._model.state_dict()

    def take(self, name: str, *shape: int) -> Tensor:
        tensor: Tensor = self._model.get_parameter(name).data
        return tensor

    def take_weight(
        self, name: str, *shape: int, is_transposed: bool = False
    ) -> Callable[[], Weight]:
        return lambda: Weight.of(self.take(name, *shape))

    def count_bytes(self, dtype: torch.dtype, *, packs_codes: bool) -> dict[str, int]:
        return {name: p.numel() * dtype.itemsize for name, p in self._model.named_parameters()}

    def logprobs(self, tokens: list[int]) -> Tensor:
        """For the token after each of `tokens`."""
        logits: Tensor = self._model(torch.tensor([tokens], device=self._device)).logits[0]
        return logits.float().log_softmax(dim=-1).cpu()

    def time(self) -> Timings:
        work = self._workload
        prefill = {
            length: median_seconds(partial(self._step, work.prompts(1, length)), work.num_prefills)
            for length in work.prompt_lengths
        }
        shapes = itertools.product(work.contexts, work.batch_sizes)
        return Timings(prefill, {shape: self._time_decode(*shape) for shape in shapes})

    def _time_decode(self, context: int, batch_size: int) -> float:
        state = self._step(self._workload.prompts(batch_size, context))

        def decode() -> None:
            nonlocal state
            state = self._step(*state)

        with sdpa_kernel(_ATTENTION):
            return median_seconds(decode, self._workload.num_decodes)

    @torch.inference_mode()
    def _step(self, tokens: Tensor, cache: Any = None) -> tuple[Tensor, Any]:
        if cache is None:
            cache = transformers.DynamicCache(config=self._model.config)
        num_cached = cache.get_seq_length()
        options = {self._cache_argument: cache, "logits_to_keep": 1}
        logits = self._model(tokens.to(self._device), **options).logits
        assert cache.get_seq_length() > num_cached, "transformers ignored the cache"
        return logits.argmax(dim=-1).cpu(), cache

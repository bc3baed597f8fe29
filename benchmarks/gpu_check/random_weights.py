"""Random weights for a workload: handed straight to a runner, or saved as a checkpoint."""

import itertools
import json
import string
from collections.abc import Callable
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor

from baton.kernels.weight import Weight
from benchmarks.gpu_check.workload import Workload
from tests.tiny import build_tokenizer
from tests.vocabulary import BOS, EOS

_FP8_MAX = 448


class RandomWeights:
    """A `WeightSource` that draws each tensor on the device when it is asked for."""

    dtype = torch.bfloat16

    def __init__(self, workload: Workload, device: torch.device) -> None:
        self._workload, self._device = workload, device

    def __contains__(self, name: str) -> bool:
        return False  # Only optional forms of a tensor are looked for.

    def take(self, name: str, *shape: int) -> Tensor:
        if len(shape) == 1:
            return torch.ones(shape, dtype=self.dtype, device=self._device)
        return torch.randn(shape, dtype=self.dtype, device=self._device) / shape[-1] ** 0.5

    def take_weight(
        self, name: str, *shape: int, is_transposed: bool = False
    ) -> Callable[[], Weight]:
        return lambda: Weight.of(self.take(name, *shape))

    def count_bytes(self, dtype: torch.dtype, *, packs_codes: bool) -> dict[str, int]:
        return {}  # A worker on a GPU measures what it has taken.

    def save(self, folder: Path, *, in_fp8: bool) -> Path:
        """A Llama checkpoint. In FP8, its projections have a scale for each output."""
        spec, config = self._workload.model_spec(), self._workload.config
        row, table = (spec.hidden_size,), (spec.vocab_size, spec.hidden_size)
        shapes: dict[str, tuple[int, ...]] = {"model.embed_tokens": table, "lm_head": table}
        shapes |= {"model.norm": row} | spec.adaptable_shapes()
        for layer, kind in itertools.product(range(len(spec.layers)), ("input", "post_attention")):
            shapes[f"model.layers.{layer}.{kind}_layernorm"] = row
        tensors = {}
        for name, shape in shapes.items():
            weight = self.take(name, *shape)
            if in_fp8 and name.endswith("_proj"):
                scale = weight.abs().amax(dim=1, keepdim=True).float() / _FP8_MAX
                weight = (weight / scale).clamp(-_FP8_MAX, _FP8_MAX).to(torch.float8_e4m3fn)
                tensors[f"{name}.weight_scale"] = scale.cpu()
            tensors[f"{name}.weight"] = weight.cpu()
        folder.mkdir()
        save_file(tensors, folder / "model.safetensors")
        config = config | {"bos_token_id": BOS, "eos_token_id": EOS}
        config |= {"quantization_config": {"quant_method": "fbgemm_fp8"}} if in_fp8 else {}
        (folder / "config.json").write_text(json.dumps(config))
        _save_tokenizer(folder, spec.vocab_size)
        return folder


def _save_tokenizer(folder: Path, vocab_size: int) -> None:
    """Every id gets a text, so that grammars and detokenizing have their real cost."""
    build_tokenizer().save_pretrained(folder)
    file = folder / "tokenizer.json"
    content = json.loads(file.read_text())
    vocabulary = content["model"]["vocab"]
    words = map("".join, itertools.product(string.ascii_letters + string.digits, repeat=3))
    vocabulary |= zip(words, range(len(vocabulary), vocab_size), strict=False)
    file.write_text(json.dumps(content))

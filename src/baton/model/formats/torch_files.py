"""Lists the tensors of a pytorch_model.bin. torch reads only tensors from it, and runs no code."""

from pathlib import Path

import torch

from baton.errors import SetupError
from baton.model.formats.stored import Stored, is_dense
from baton.model.spec import TensorNames


def list_tensors(file: Path, names: TensorNames) -> dict[str, Stored]:
    """The tensors that are used, by their names in the spec."""
    try:
        saved = dict(torch.load(file, "cpu", weights_only=True, mmap=True))
    except Exception as error:  # A damaged pickle can raise any kind of error.
        raise SetupError(f"Cannot read {file}: it is not a file of plain tensors.") from error
    tensors = {}
    for saved_name, tensor in saved.items():
        if name := names.translate(str(saved_name)):
            if not (isinstance(tensor, torch.Tensor) and is_dense(name, tensor.dtype)):
                raise SetupError(f"Cannot read {file}: {saved_name!r} is not a dense tensor.")
            read = {"weight": tensor.detach()}.copy
            tensors[name] = Stored.dense(saved_name, tensor.dtype, tuple(tensor.shape), read)
    return tensors

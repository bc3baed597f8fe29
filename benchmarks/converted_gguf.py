"""Checks each GGUF architecture on a tiny random model that llama.cpp's own converter has written.

    python -m benchmarks.converted_gguf LLAMA_CPP_SOURCE [FAMILY ...]

The log-probabilities must match transformers' on the original checkpoint. Exits with 1 on a miss.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from transformers import AutoTokenizer

from tests.gguf_files import CONVERTIBLE, FAMILIES
from tests.model.logprobs import baton_logprobs, oracle_logprobs
from tests.tiny import REAL_MODEL, load_oracle, write_checkpoint, write_sentencepiece_checkpoint

TOLERANCE = 1e-3

# For some families transformers replaces the stand-in's pre-tokenizer with one that the converter
# does not recognize. Only weights are compared here, so the converter is told the name.
CONVERT = """
import runpy, sys
sys.path[0] = sys.argv.pop(1)
from conversion.base import TextModel
TextModel.get_vocab_base_pre = lambda model, tokenizer: "smollm"
runpy.run_module("convert_hf_to_gguf", run_name="__main__")
"""


def write_source(folder: Path, family: str) -> None:
    """The converter takes only tokenizers that it knows."""
    source = REAL_MODEL
    if family.startswith("gemma4"):
        source = write_sentencepiece_checkpoint(folder / "vocabulary")
    tokenizer = AutoTokenizer.from_pretrained(source)
    options = CONVERTIBLE.get(family, {}) | {"vocab_size": len(tokenizer)}
    if family.startswith("gemma4"):
        options["vocab_size_per_layer_input"] = len(tokenizer)
    write_checkpoint(folder, family, torch.float32, **options)
    tokenizer.save_pretrained(folder)


def measure(source: Path, family: str) -> float:
    with tempfile.TemporaryDirectory() as name:
        folder, path = Path(name) / "source", Path(name) / "model.gguf"
        write_source(folder, family)
        flags = ["--outtype", "f32", "--outfile", path, *["--no-mtp"] * ("qwen3_5" in family)]
        done = subprocess.run(
            [sys.executable, "-c", CONVERT, source, folder, *flags], capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr[-2000:]
        return float((baton_logprobs(path) - oracle_logprobs(load_oracle(folder))).abs().max())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path)
    parser.add_argument("families", nargs="*", default=FAMILIES)
    arguments, errors = parser.parse_args(), []
    for family in arguments.families:
        errors.append(measure(arguments.source, family))
        print(f"{family}: the largest error is {errors[-1]:.1e}", flush=True)
    sys.exit(not all(error < TOLERANCE for error in errors))


if __name__ == "__main__":
    main()

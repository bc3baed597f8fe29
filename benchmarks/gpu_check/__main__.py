"""Check the CUDA back end on this machine's GPU, and time it. It needs no network."""

import argparse
import gc
import importlib
import os
import sys
import time

# Speed comes first: kernels that another part has compiled would hide a gap in the warm-up.
PARTS = ("speed", "kernels", "steps", "models", "handoff", "serving")
ON_REQUEST = ("families",)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_check", description=__doc__)
    parser.add_argument("--small", action="store_true", help="tiny shapes, interpreted on the CPU")
    parts = PARTS + ON_REQUEST
    parser.add_argument("--only", choices=parts, action="append", help="run this part; repeats")
    options = parser.parse_args()

    # Triton and the hub's client read these when they are imported.
    os.environ["TRITON_INTERPRET"] = str(int(options.small))
    os.environ["HF_HUB_OFFLINE"] = "1"
    if options.small:  # A real run collects as often as a worker does, since it is timed.
        gc.set_threshold(200_000)  # The imports alone would set off seconds of collections.
    import torch

    if not options.small and not torch.cuda.is_available():
        sys.exit("torch sees no GPU. `make gpu-check SMALL=1` runs a small check on the CPU.")
    import transformers
    import triton  # type: ignore[import-untyped]  # It has no type information.

    from benchmarks.gpu_check.interpreter import speed_up_interpreter
    from benchmarks.gpu_check.report import Report

    if options.small:
        speed_up_interpreter()
    transformers.logging.disable_progress_bar()
    device = torch.device("cpu" if options.small else "cuda:0")
    name = "Triton's interpreter" if options.small else torch.cuda.get_device_name(device)
    versions = (
        f"{module.__name__} {module.__version__}" for module in (torch, triton, transformers)
    )
    print(", ".join([name, *versions]), flush=True)

    report, began = Report(), time.monotonic()
    for part in parts:
        if part in (options.only or PARTS):
            print(f"\n## {part.capitalize()}", flush=True)
            part_began = time.monotonic()
            importlib.import_module(f"benchmarks.gpu_check.{part}").run(device, report)
            gc.collect()  # The next part needs the card's memory.
            torch.cuda.empty_cache()
            print(f"This part took {time.monotonic() - part_began:.0f} s.", flush=True)
    elapsed = time.monotonic() - began
    print(f"\n{report.num_passed} checks passed, {report.num_failed} failed, in {elapsed:.0f} s.")
    return int(report.num_failed > 0)


if __name__ == "__main__":
    sys.exit(main())

"""Each Triton kernel against the reference in float32. The tests run these in the interpreter."""

import torch

from benchmarks.gpu_check.kernels import attention, products, recurrent, rowwise, sparse
from benchmarks.gpu_check.report import Report

_MODULES = attention, rowwise, products, recurrent, sparse
CHECKS = {name: check for module in _MODULES for name, check in module.CHECKS.items()}
LARGE_CHECKS = {name: check for module in _MODULES for name, check in module.LARGE_CHECKS.items()}


def run(device: torch.device, report: Report) -> None:
    # Without a GPU one check shows that this runs, since the tests run them all.
    checks = CHECKS | LARGE_CHECKS if device.type == "cuda" else dict([*CHECKS.items()][:1])
    for name, check in checks.items():
        report.check(name, check, device)

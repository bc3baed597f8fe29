"""Every family and every weight format on the cuda kernels, where `models` has one of each kind."""

import torch

from benchmarks.gpu_check.models import check_family, check_format
from benchmarks.gpu_check.report import Report
from tests.model.test_quantized import ALL_FORMATS
from tests.tiny import FAMILIES


def run(device: torch.device, report: Report) -> None:
    for family in FAMILIES:
        report.check(family, check_family, family, device)
    for format in ALL_FORMATS:
        report.check(format, check_format, format, None, device)

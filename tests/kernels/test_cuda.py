"""The cuda back end in Triton's interpreter. `make gpu-check` runs the same checks on a GPU."""

import inspect
from unittest import mock

import pytest
import torch

from baton.errors import SetupError
from baton.kernels.cuda.device_info import DeviceInfo
from baton.kernels.select import select_kernels
from baton.model.checkpoint import Checkpoint
from baton.runner.load import load_runner
from baton.settings import Settings
from benchmarks.gpu_check import families, kernels, models
from benchmarks.gpu_check.interpreter import speed_up_interpreter
from tests.client import token_prompt
from tests.kernels.interpreter import process_with
from tests.model.test_quantized import ALL_FORMATS
from tests.tiny import FAMILIES, write_checkpoint

CPU = torch.device("cpu")
MODEL_CHECKS = models.CHECKS | models.TWO_RANKS


@pytest.fixture(scope="module")
def interpret():
    with process_with(TRITON_INTERPRET="1") as call:
        call(speed_up_interpreter)
        yield call


@pytest.mark.parametrize("name", kernels.CHECKS)
def test_each_kernel_matches_the_reference(interpret, name):
    interpret(kernels.CHECKS[name], CPU)


@pytest.mark.parametrize("name", MODEL_CHECKS)
def test_a_tiny_model_runs_from_end_to_end(interpret, name):
    interpret(MODEL_CHECKS[name], CPU)


def check_without_deterministic_kernels(name):
    with mock.patch.object(DeviceInfo, "of", return_value=DeviceInfo.of(CPU)):
        MODEL_CHECKS[name](CPU)


def test_the_check_of_deterministic_output_fails_on_the_usual_kernels(interpret):
    with pytest.raises(AssertionError, match=r"cached, in company|resumed from the tokens"):
        interpret(check_without_deterministic_kernels, "deterministic: dense")


def test_the_families_part_checks_every_family_and_format():
    families.run(CPU, report := mock.Mock())
    checks = {call.args[0]: call.args[1:] for call in report.check.call_args_list}
    assert checks.keys() == {*FAMILIES, *ALL_FORMATS}
    for check, *arguments in checks.values():
        inspect.signature(check).bind(*arguments)


def load_deterministic(model, kernels):
    settings = Settings(model=str(model), device="cpu", kernels=kernels, deterministic=True)
    return load_runner(settings, Checkpoint.find(str(model)))[1]


@pytest.mark.parametrize(
    ("family", "words"),
    [("lfm2", "recurrent layers"), *((f"deepseek_{v}", "sparse attention") for v in ("v32", "v4"))],
)
def test_deterministic_refuses_other_layers_by_name(interpret, tmp_path, family, words):
    model = write_checkpoint(tmp_path, family)
    with pytest.raises(SetupError, match=f"--deterministic does not support a model with {words}"):
        interpret(load_deterministic, model, "cuda")
    assert load_deterministic(model, "cpu")["deterministic"] == "on"


def test_deterministic_refuses_the_reference_kernels(tiny_model):
    with pytest.raises(SetupError, match="reference cannot be --deterministic"):
        load_deterministic(tiny_model, "reference")


def test_the_interpreter_is_refused_on_a_gpu(interpret):
    with pytest.raises(SetupError, match="Unset TRITON_INTERPRET"):
        interpret(select_kernels, "auto", torch.device("cuda:0"), torch.float32, 1)


async def test_a_deterministic_worker_takes_no_kv_from_one_that_is_not(servers):
    gateway = await servers.cluster(decode={"deterministic": True})
    await gateway.generate(token_prompt(40))
    (problem,) = (await gateway.idle())["decode-0"]["peers"].values()
    assert problem == "deterministic is on here and off there"

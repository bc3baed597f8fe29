"""A GPU that torch cannot use. torch's answers are played back, because no test has such a GPU."""

import warnings

import pytest
import torch

from baton.errors import SetupError
from baton.launch.devices import means_gpu, share_devices
from baton.runner.load import find_device

TOO_OLD = "The NVIDIA driver on your system is too old (found version 12080). Please update.\nMore."
NO_DRIVER = "Found no NVIDIA driver on your system. Please check."


@pytest.fixture
def play(monkeypatch, tmp_path):
    def play(num_listed, problem=None, device_files=()):
        def is_available():
            if problem == TOO_OLD:
                warnings.warn(f"CUDA initialization: {problem}", stacklevel=1)
            return not problem

        def init():
            raise RuntimeError(problem)

        monkeypatch.setattr(torch.cuda, "device_count", lambda: num_listed)
        monkeypatch.setattr(torch.cuda, "is_available", is_available)
        monkeypatch.setattr(torch.cuda, "init", init)
        monkeypatch.setattr("baton.runner.gpus._DEVICE_FILES", tmp_path)
        for name in device_files:
            (tmp_path / name).touch()

    return play


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("machine", "cause"),
    [((1, TOO_OLD), "too old (found version 12080)"), ((0, NO_DRIVER, ["nvidia3"]), "no NVIDIA")],
    ids=["old driver", "driver not on the library path"],
)
def test_auto_takes_the_cpu_with_one_warning_and_cuda_is_one_error(play, caplog, machine, cause):
    play(*machine)
    assert share_devices(["auto", "auto"]) == ["cpu", "cpu"]
    (line,) = caplog.messages
    assert cause in line and "CPU" in line and "\n" not in line
    assert find_device("auto").type == "cpu"
    assert caplog.messages == [line, line]
    for ask in (lambda: find_device("cuda:0"), lambda: share_devices(["auto", "cuda"])):
        with pytest.raises(SetupError, match="--device cpu") as error:
            ask()
        assert cause in str(error.value) and "\n" not in str(error.value)


def test_nothing_is_said_without_a_gpu_or_with_device_cpu(play, caplog):
    play(0, NO_DRIVER, ["nvidiactl"])
    assert (share_devices(["auto"]), find_device("auto").type) == (["cpu"], "cpu")
    play(1, TOO_OLD)
    assert (share_devices(["cpu"]), find_device("cpu").type) == (["cpu"], "cpu")
    assert not caplog.messages


def test_a_gpu_that_works_is_taken(play):
    play(2)
    assert share_devices(["auto", "auto"]) == ["cuda:0", "cuda:1"]
    assert find_device("auto") == torch.device("cuda:0")
    assert means_gpu("cuda") and means_gpu("cuda:1") and not means_gpu("cpu")


def test_auto_means_a_gpu_only_if_torch_can_use_it(play, monkeypatch, caplog):
    monkeypatch.setattr("baton.launch.devices.may_use_gpus", lambda requested: True)
    play(1)
    assert means_gpu("auto")
    play(1, TOO_OLD)
    assert not means_gpu("auto") and not caplog.messages

"""Baton from its sdist, outside the checkout. The new environments borrow our dependencies."""

import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from tests.client import Client, token_prompt
from tests.commands import Command

ROOT = Path(__file__).parents[2]


def check(*command, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.parametrize(("compiler", "kernels"), [("cc", "cpu-"), ("/no/cc", "reference")])
async def test_an_installed_baton_answers(tiny_model, tmp_path, monkeypatch, compiler, kernels):
    source, venv = tmp_path / "source", tmp_path / "venv"
    built = shutil.ignore_patterns("*.so", "*.egg-info", "__pycache__")
    shutil.copytree(ROOT / "src", source / "src", ignore=built)
    for name in ("pyproject.toml", "setup.py", "MANIFEST.in", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    # Optimizing takes minutes. `make setup` has done that, for all other tests.
    (quick := tmp_path / "cc").write_text(f'#!/bin/sh\nexec {compiler} "$@" -O0 -g0\n')
    quick.chmod(0o755)
    environ = os.environ | {"CC": str(quick) if shutil.which(compiler) else compiler}
    # This makes an sdist, and the wheel from that.
    check(sys.executable, "-m", "build", "--no-isolation", source, env=environ)
    check(sys.executable, "-m", "venv", "--without-pip", venv)
    (wheel,) = (source / "dist").glob("*.whl")
    pip = (sys.executable, "-m", "pip", "--python", venv / "bin/python")
    check(*pip, "install", "--no-deps", "--no-index", wheel)
    (packages,) = venv.glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    shutil.rmtree(source)

    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PYTHONPATH", raising=False)
    monkeypatch.setattr("tests.commands.BATON", [venv / "bin/baton"])
    with Command("serve", tiny_model, "--device", "cpu", "--num-prefill", 0) as command:
        async with Client(await command.url()) as client:
            assert len((await client.generate(token_prompt(20)))["token_ids"]) == 8
            assert (await client.workers())["decode-0"]["kernels"].startswith(kernels)
            assert ("Install a C compiler" in command.output) == (kernels == "reference")
            for file in (ROOT / "src/baton/server/dashboard").iterdir():
                path = "/" if file.name == "index.html" else f"/dashboard/{file.name}"
                async with client.http.get(path) as response:
                    assert await response.read() == file.read_bytes()


def test_help_imports_nothing_slow():
    command = [sys.executable, "-X", "importtime", "-m", "baton", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "typer" in imported and "plan" in result.stdout
    assert not imported & {"torch", "transformers", "numpy", "aiohttp", "pydantic"}

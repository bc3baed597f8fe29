"""Baton asks only for versions that its tests have run, and installs what a GPU needs."""

import re
import tomllib
from importlib import metadata
from itertools import chain
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[1]
PYPROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
EXTRAS = PYPROJECT["project"]["optional-dependencies"]
PINS = {
    canonicalize_name(name): version
    for name, version in re.findall(r"^(\S+)==(\S+)", (ROOT / "constraints.txt").read_text(), re.M)
}


def test_each_floor_is_the_version_that_the_tests_run():
    lists = [PYPROJECT["build-system"]["requires"], PYPROJECT["project"]["dependencies"]]
    wrong = []
    for requirement in map(Requirement, chain(*lists, *EXTRAS.values())):
        floors = [part.version for part in requirement.specifier if part.operator in (">=", "==")]
        if floors != [pin := PINS.get(canonicalize_name(requirement.name))]:
            wrong.append(f"pyproject.toml has {requirement}, and constraints.txt has {pin}.")
    assert not wrong


def test_setup_installs_nixl_for_each_cuda_version():
    """NIXL imports the build for torch's CUDA version, and fails if that one is missing."""
    assert "nixl" in {Requirement(line).name for line in EXTRAS["dev"]}
    builds = {Requirement(line).name for line in metadata.requires("nixl")}
    assert {PINS.get(build) for build in builds} == {PINS["nixl"]}


def test_the_image_finds_the_driver_where_gke_mounts_it():
    image = (ROOT / "Dockerfile").read_text().rpartition("\nFROM ")[2]
    assert re.search(r"^ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64\b", image, re.M)

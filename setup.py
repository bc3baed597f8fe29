"""Builds the C kernels. Everything else about the package is in pyproject.toml."""

from glob import glob

from setuptools import Extension, setup

SOURCES = "src/baton/kernels/cpu/csrc"

setup(
    ext_modules=[
        Extension(
            "baton.kernels.cpu._native",
            sources=sorted(glob(f"{SOURCES}/*.c")),
            depends=sorted(glob(f"{SOURCES}/*.h")),
            extra_compile_args=[
                "-std=gnu11",
                "-O3",
                "-g1",
                # The compiler must not fuse a multiply and an add in one loop and not in another.
                "-ffp-contract=off",
                "-fvisibility=hidden",
                "-pthread",
            ],
            extra_link_args=["-pthread"],
            libraries=["m"],
            optional=True,  # Without a compiler, Baton runs on the reference kernels.
        )
    ]
)

"""Triton decides on import whether it interprets or compiles, so each has a process of its own."""

import gc
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from unittest import mock


@contextmanager
def process_with(**variables):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        with mock.patch.dict("os.environ", variables, OPENBLAS_NUM_THREADS="1"):
            process.submit(gc.set_threshold, 200_000)  # The first task starts the process.
        yield lambda function, *args: process.submit(function, *args).result()

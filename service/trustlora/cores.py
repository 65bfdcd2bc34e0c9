"""How many cores this process may use. Every thread count comes from here."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import joblib
import torch
from threadpoolctl import ThreadpoolController, threadpool_limits


def usable_cores() -> int:
    """The machine's cores, or fewer under a CPU affinity or a container's cgroup quota."""
    return joblib.cpu_count()


def limit_library_threads() -> None:
    """Keeps torch and BLAS to the usable cores, unless OMP_NUM_THREADS gives them a count.

    Neither reads a quota, and threads beyond it only get the whole container throttled.
    """
    cores = usable_cores()
    if cores == os.cpu_count() or os.environ.get("OMP_NUM_THREADS"):
        return
    torch.set_num_threads(min(torch.get_num_threads(), cores))
    for library in ThreadpoolController().select(user_api="blas").lib_controllers:
        library.set_num_threads(min(library.num_threads, cores))


@contextmanager
def one_blas_thread() -> Iterator[None]:
    """Keeps BLAS to one thread, for SciPy's optimisers.

    NumPy and SciPy each bring their own OpenBLAS, and L-BFGS alternates between them. The idle
    one's threads spin meanwhile, which made a fit thirty times slower on a busy machine.
    """
    with threadpool_limits(1, "blas"):
        yield

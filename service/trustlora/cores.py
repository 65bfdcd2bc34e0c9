"""How many cores this process may use. Every thread count comes from here."""

import os

import joblib
import torch
from threadpoolctl import ThreadpoolController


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

"""How many cores this process may use. Every thread count comes from here."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import joblib
import torch
from threadpoolctl import ThreadpoolController, threadpool_limits

_CPU_CORES_A_FRONT_END = 8
# So many bring about as many requests as the service's own process can take.
_MOST_FRONT_ENDS = 8


def usable_cores() -> int:
    """The machine's cores, or fewer under a CPU affinity or a container's cgroup quota."""
    return joblib.cpu_count()


def front_ends_for(device_type: str) -> int:
    """How many front ends `--front-ends auto` starts.

    A GPU leaves the cores free, but for the service's event loop and its lane. On a CPU the network
    wants them all, and one process keeps up with it until they are many.
    """
    if os.name != "posix":
        return 0
    cores = usable_cores()
    wanted = cores - 2 if device_type == "cuda" else cores // _CPU_CORES_A_FRONT_END
    return min(max(wanted, 0), _MOST_FRONT_ENDS)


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

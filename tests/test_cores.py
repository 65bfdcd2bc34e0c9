import io
import os
from unittest import mock

import pytest
import torch
from threadpoolctl import threadpool_info, threadpool_limits

from trustlora.cores import front_ends_for, usable_cores
from trustlora.engine.cpu import using_threads
from trustlora.engine.lanes import Lanes
from trustlora.model.network import pick_device

V1 = "cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"


@pytest.fixture
def container(monkeypatch):
    """Puts the process on a node of 64 cores, with these files under /sys/fs/cgroup."""
    exists, real_open, files = os.path.exists, open, {}
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    monkeypatch.setattr(
        os.path, "exists", lambda p: p in files if "cgroup" in str(p) else exists(p)
    )

    def opened(path, *more, **named):
        return io.StringIO(files[path]) if path in files else real_open(path, *more, **named)

    with mock.patch("builtins.open", opened):
        yield lambda own: files.update({f"/sys/fs/cgroup/{name}": own[name] for name in own})


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({"cpu.max": "max 100000\n"}, 64),
        ({"cpu.max": "250000 100000\n"}, 3),
        ({"cpu.max": "10000 100000\n"}, 1),
        (dict(zip(V1, ("400000\n", "100000\n"), strict=True)), 4),
        (dict(zip(V1, ("-1\n", "100000\n"), strict=True)), 64),
    ],
)
def test_it_follows_a_quota(container, files, cores):
    container(files)
    assert usable_cores() == cores


@pytest.mark.parametrize(
    ("cores", "on_cpu", "on_cuda"), [(2, 0, 0), (4, 0, 2), (8, 1, 6), (64, 8, 8)]
)
def test_front_ends_follow_the_device_and_the_quota(container, cores, on_cpu, on_cuda):
    container({"cpu.max": f"{cores}00000 100000\n"})
    assert (front_ends_for("cpu"), front_ends_for("cuda")) == (on_cpu, on_cuda)


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs Linux")
def test_it_follows_the_affinity():
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [min(allowed)])
    try:
        assert usable_cores() == 1
    finally:
        os.sched_setaffinity(0, allowed)


@pytest.mark.parametrize(("variable", "threads"), [("", 1), ("2", 2)])
def test_torch_and_blas_keep_to_it_unless_told_a_count(container, monkeypatch, variable, threads):
    container({"cpu.max": "100000 100000\n"})
    monkeypatch.setenv("OMP_NUM_THREADS", variable)
    with using_threads(2), threadpool_limits(2, "blas"):
        assert Lanes.of(pick_device("cpu")).threads == torch.get_num_threads() == threads
        blas = {own["num_threads"] for own in threadpool_info() if own["user_api"] == "blas"}
        assert blas == {threads}

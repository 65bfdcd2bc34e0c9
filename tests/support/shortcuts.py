"""Every patch that makes the tests quicker, so that the service's private names are in one place.

None changes an answer. Services in processes of their own, and Ray's replicas, run without them.
"""

import contextlib
from functools import cache
from types import SimpleNamespace
from unittest import mock

from tests.support.forking import ForkedWorker, forked_front_end
from trustlora.api.front_ends import pool
from trustlora.calibration import background
from trustlora.calibration.offline import OfflineRunner
from trustlora.engine import autotune, numerical_check
from trustlora.jobs import improve
from trustlora.tenants import replication

_costs = {}
_read_photo_once = cache(numerical_check.read_image)


@contextlib.contextmanager
def throughout():
    """Larger batches, since a tiny network's time goes on the calls, and forked processes."""
    start = OfflineRunner.__init__

    def started(runner, network, *more, **named):
        start(runner, network, *more, **named)
        if network.device.type == "cpu":
            runner._trust_size = 64

    with (
        mock.patch.object(OfflineRunner, "__init__", started),
        # A busy machine can stall a replica for over the second that a write waits for it.
        mock.patch.object(replication, "_LONGEST_WAIT_FOR_OTHERS", 30),
        mock.patch.object(background, "_SLICE", 64),
        mock.patch.object(numerical_check, "read_image", _read_photo_once),
        mock.patch.object(pool, "subprocess", SimpleNamespace(Popen=forked_front_end)),
        mock.patch.object(improve, "subprocess", SimpleNamespace(Popen=ForkedWorker, PIPE=None)),
    ):
        yield


def timing_each_model_once():
    """A service that starts in this context takes the times that an earlier one measured."""
    measure = autotune._costs

    def remembered(model, runner, probe, many, sizes, has_per_row):
        if sizes:  # On CUDA, measuring also warms each size.
            return measure(model, runner, probe, many, sizes, has_per_row)
        key = model.digest, type(runner), runner.network.dtype, many, has_per_row
        if key not in _costs:
            _costs[key] = measure(model, runner, probe, many, sizes, has_per_row)
        return _costs[key]

    return mock.patch.object(autotune, "_costs", remembered)

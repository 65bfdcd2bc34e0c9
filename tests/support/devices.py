"""A device that is busy, or faulty, on demand."""

import contextlib
import threading
from unittest import mock


class Gate:
    def __init__(self):
        self.reached, self.opened, self.images = threading.Event(), threading.Event(), 0


@contextlib.contextmanager
def before_each_batch(client, hook):
    """`hook` gets the batch's size. What it raises, the device has raised."""
    executor = client.service.runtime.engine.executor
    launch = executor._launch

    def hooked(mixes, *more):
        hook(len(mixes))
        return launch(mixes, *more)

    with mock.patch.object(executor, "_launch", hooked):
        yield


@contextlib.contextmanager
def held(client):
    """Batches wait until the gate is opened."""
    gate = Gate()

    def wait(size):
        gate.images += size
        gate.reached.set()
        gate.opened.wait(120)

    with before_each_batch(client, wait):
        try:
            yield gate
        finally:
            gate.opened.set()


def admitted(client):
    return client.service.admission.queue.total

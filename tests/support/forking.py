"""The package's programs in processes of their own, without the seconds that imports take.

Each is forked from a process that holds the large libraries.
"""

import multiprocessing
import os
import runpy
import sys
import threading
from contextlib import chdir
from functools import cache
from multiprocessing import forkserver
from multiprocessing.connection import Connection
from pathlib import Path
from unittest import mock

_ROOT = Path(__file__).parents[2]
_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(["tests.support.preloaded"])
# The forks' parent outlives the test that starts it, so it must not have that test's variables.
_FIRST_ENVIRONMENT = dict(os.environ)


@cache
def start_parent():
    with mock.patch.dict(os.environ, _FIRST_ENVIRONMENT, clear=True), chdir(_ROOT):
        forkserver.ensure_running()


class _Forked:
    """The parts of `subprocess.Popen` that tests and the pool of front ends use."""

    def __init__(self, program, arguments, descriptors):
        start_parent()
        ends = [Connection(os.dup(number)) for number in descriptors]
        given = program, arguments, dict(os.environ), ends
        self._process = _FORKS.Process(target=_run, args=given)
        self._process.start()
        for end in ends:
            end.close()
        self.pid, self.kill = self._process.pid, self._process.kill

    def send_signal(self, number):
        os.kill(self.pid, number)

    def wait(self, timeout=None):
        """The exit status, or None if it still runs."""
        self._process.join(timeout)
        return self._process.exitcode


class ForkedCommand(_Forked):
    """`trustlora`, with the package imported anew. Its output is a pipe, read as text."""

    def __init__(self, *arguments, stderr=None):
        reading, writing = os.pipe()
        self.stdout = os.fdopen(reading)
        with os.fdopen(writing) as out:
            streams = out.fileno(), stderr.fileno() if stderr else 2
            super().__init__(_command, list(map(str, arguments)), streams)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()
        self.wait()
        self.stdout.close()


class ForkedWorker(_Forked):
    """Takes the place of the `subprocess.Popen` that starts a job's training process."""

    def __init__(self, command, **_):
        (source, sink), (reading, writing) = os.pipe(), os.pipe()
        self.stdin, self.stdout = os.fdopen(sink, "wb"), os.fdopen(reading, "rb")
        self._asking = threading.Lock()
        with os.fdopen(source) as given, os.fdopen(writing, "w") as out:
            super().__init__(_worker, command[-1:], (out.fileno(), 2, given.fileno()))

    def poll(self):
        with self._asking:
            return self._process.exitcode

    def wait(self, timeout=None):
        with self._asking:
            return super().wait(timeout)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stdin.close()
        self.stdout.close()
        self.wait()


def forked_front_end(command, pass_fds, env):
    """Takes the place of the `subprocess.Popen` that starts a front end."""
    return _Forked(_front_end, [command[command.index("-m") + 1]], (1, 2, *pass_fds))


def _run(program, arguments, environment, ends):
    for number, stream in enumerate(ends[:2], 1):
        with stream:
            os.dup2(stream.fileno(), number)
    os.environ.clear()
    os.environ.update(environment)
    descriptors = [os.dup(end.fileno()) for end in ends[2:]]
    for end in ends[2:]:
        end.close()
    program(arguments, descriptors)


def _command(arguments, _):
    for name in [name for name in sys.modules if name.partition(".")[0] == "trustlora"]:
        del sys.modules[name]
    sys.path[:0] = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    sys.argv[1:] = arguments
    runpy.run_module("trustlora", run_name="__main__")


def _front_end(arguments, descriptors):
    sys.argv[1:] = map(str, descriptors)
    runpy.run_module(*arguments, run_name="__main__")


def _worker(arguments, descriptors):
    os.dup2(*descriptors, 0)
    sys.stdin = os.fdopen(0)
    runpy.run_module(*arguments, run_name="__main__")

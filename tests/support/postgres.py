"""A real PostgreSQL server of the tests' own."""

import contextlib
import itertools
import os
import shutil
import signal
import socket
import subprocess
import tempfile
from pathlib import Path

import psutil
import psycopg


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def _signal_each(processes, number):
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(number)


class Postgres:
    def __init__(self, programs, folder):
        self._programs, self._folder, self._port = programs, folder, free_port()
        self._numbers = itertools.count()
        self._user = "nobody" if os.geteuid() == 0 else None  # It refuses to run as root.
        if self._user:
            shutil.chown(folder, self._user)
        self.run("initdb", "-D", "data", "-U", "tests", "-A", "trust", "-E", "UTF8", "--no-sync")

    def run(self, program, *arguments):
        command = [self._programs / program, *arguments]
        done = subprocess.run(
            command, cwd=self._folder, user=self._user, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr

    def start(self):
        # No fsync (-F), which guards only against the machine's crash. With it, a recovery
        # flushes every file of every database made so far, and that can take over a minute.
        options = f"-h 127.0.0.1 -p {self._port} -k '' -F"
        self.run("pg_ctl", "start", "-w", "-D", "data", "-l", "log", "-o", options)

    def crash(self):
        """With no checkpoint, so that the next start has to recover."""
        self.run("pg_ctl", "stop", "-w", "-D", "data", "-m", "immediate")

    @contextlib.contextmanager
    def stopped(self):
        """Hangs this server's processes. Their kernel goes on accepting and acknowledging."""
        main = int(Path(self._folder, "data/postmaster.pid").read_text().split()[0])
        processes = [psutil.Process(main)]
        processes[0].suspend()  # First, so that it starts no more.
        try:
            processes += processes[0].children()
            _signal_each(processes, signal.SIGSTOP)
            yield
        finally:
            _signal_each(processes, signal.SIGCONT)

    def new_database(self, options=""):
        name, server = f"db{next(self._numbers)}", f"postgresql://tests@127.0.0.1:{self._port}"
        with psycopg.connect(f"{server}/postgres", autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name} {options}")
        return f"{server}/{name}"


@contextlib.contextmanager
def postgres_server(programs):
    with tempfile.TemporaryDirectory(prefix="postgres-") as folder:
        server = Postgres(programs, folder)
        server.start()
        try:
            yield server
        finally:
            server.crash()

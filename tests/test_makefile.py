"""What the Makefile installs, with a stand-in for Python, and with real pip on a loopback index."""

import os
import shlex
import shutil
import socket
import subprocess
import sys
import threading
import tomllib
import zipfile
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]

# It logs what it is asked, and keeps the dist-info folders that the Makefile looks for.
FAKE_PYTHON = """#!/bin/sh
site=.venv/lib/python3/site-packages
echo "$*" >> calls
case "$*" in
  "-m venv .venv")
    mkdir -p .venv/bin $site
    cp "$0" .venv/bin/python
    for tool in trustlora pytest ruff mypy lint-imports; do cp "$0" .venv/bin/$tool; done ;;
  *uninstall*)
    for name in "$@"; do rm -rf "$site/$(echo "$name" | tr - _)"-*; done ;;
  *install*torchvision*)
    build=${PIP_INDEX_URL:++cpu}
    mkdir "$site/torch-9$build.dist-info" "$site/torchvision-9$build.dist-info" ;;
  *editable*gpu*) mkdir -p $site/onnxruntime_gpu-9.dist-info ;;
  *editable*cpu*) mkdir -p $site/onnxruntime-9.dist-info ;;
esac
"""
CPU_BUILD = {"torch-9+cpu", "torchvision-9+cpu"}
DEFAULT_BUILD = {"torch-9", "torchvision-9"}


class Checkout:
    def __init__(self, folder, index):
        self.folder = folder
        for name in ("Makefile", "pyproject.toml"):
            shutil.copy(ROOT / name, folder)
        self.write_program("python3", FAKE_PYTHON)
        self.write_program("nvidia-smi", "#!/bin/sh\nexit 1\n")
        path = f"{folder}{os.pathsep}{os.environ['PATH']}"
        self.env = {"PATH": path, "TORCH_INDEX": index, "PIP_CONFIG_FILE": os.devnull}

    def write_program(self, name, text):
        (self.folder / name).write_text(text)
        (self.folder / name).chmod(0o755)

    def run(self, *words):
        command = ["make", *words]
        return subprocess.run(
            command, cwd=self.folder, env=self.env, capture_output=True, text=True
        )

    def make(self, *words):
        """The extras that the command installed, or None if it installed nothing."""
        (calls := self.folder / "calls").write_text("")
        done = self.run(*words)
        assert done.returncode == 0, done.stderr
        return calls.read_text().partition("--editable .[")[2].partition("]")[0] or None

    def packages(self):
        found = self.folder.glob(".venv/lib/*/site-packages/[ot]*.dist-info")
        return {path.stem for path in found}


@pytest.fixture
def closed_port():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{unused.getsockname()[1]}"


@pytest.fixture
def checkout(tmp_path, closed_port):
    return Checkout(tmp_path, closed_port)


@pytest.mark.parametrize(
    ("targets", "installs"),
    [
        ("serve serve test lint serve install", ["cpu", None, "cpu,dev", None, None, None]),
        ("lint serve test", ["cpu,dev", None, None]),
    ],
)
def test_each_target_installs_what_it_needs_once(checkout, targets, installs):
    assert [checkout.make(target) for target in targets.split()] == installs
    assert checkout.packages() == CPU_BUILD | {"onnxruntime-9"}


def test_a_changed_pyproject_installs_the_same_extras_again(checkout):
    checkout.make("install", "EXTRAS=postgres")
    os.utime(next(checkout.folder.glob(".venv/.installed-*")), (0, 0))
    assert checkout.make("serve") == "cpu,postgres"


def test_the_gpu_extra_is_remembered(checkout):
    assert checkout.make("install", "EXTRAS=gpu") == "gpu"
    assert [checkout.make(target) for target in ("serve", "test")] == [None, "dev,gpu"]
    assert checkout.packages() == DEFAULT_BUILD | {"onnxruntime_gpu-9"}


def test_cpu_and_gpu_replace_each_other(checkout):
    checkout.make("serve")
    assert checkout.make("gpu") == "bench,dev,gpu"
    assert checkout.packages() == DEFAULT_BUILD | {"onnxruntime_gpu-9"}
    assert checkout.make("install", "EXTRAS=cpu") == "bench,cpu,dev"
    assert checkout.packages() == DEFAULT_BUILD | {"onnxruntime-9"}


def test_cpu_and_gpu_together_are_refused(checkout):
    done = checkout.run("install", "EXTRAS=gpu,dev,cpu")
    assert (done.returncode, "only one" in done.stderr) == (2, True)
    assert not (checkout.folder / ".venv").exists()


def test_a_failed_install_is_tried_again(checkout):
    assert checkout.run("install", "INSTALLER=false").returncode
    assert checkout.make("install") == "cpu"


def test_a_machine_with_a_gpu_keeps_the_default_build(checkout):
    checkout.write_program("nvidia-smi", "#!/bin/sh\necho GPU 0\n")
    checkout.make("serve")
    assert checkout.packages() == DEFAULT_BUILD | {"onnxruntime-9"}


def test_an_empty_index_takes_the_default_build(checkout):
    checkout.make("serve", "TORCH_INDEX=")
    assert checkout.packages() == DEFAULT_BUILD | {"onnxruntime-9"}


def test_torch_is_asked_for_as_the_package_asks():
    """Otherwise the package's own install could replace one of the two."""
    needs = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    wanted = shlex.join(need for need in needs if need.startswith("torch"))
    assert f"TORCH := {wanted}\n" in (ROOT / "Makefile").read_text()


def write_wheel(index, name, version):
    (index / name).mkdir(parents=True)
    with zipfile.ZipFile(index / name / f"{name}-{version}-py3-none-any.whl", "w") as wheel:
        info = f"{name}-{version}.dist-info"
        wheel.writestr(
            f"{info}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}"
        )
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        wheel.writestr(f"{info}/RECORD", "")


@pytest.fixture
def indexes(tmp_path):
    """The address of three indexes. The default one is newer, so pip would prefer it."""
    for name in ("torch", "torchvision"):
        write_wheel(tmp_path / "indexes/default", name, "9")
        write_wheel(tmp_path / "indexes/cpu", name, "8+cpu")
    write_wheel(tmp_path / "indexes/half", "torch", "10+cpu")
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path / "indexes")
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.mark.parametrize(("index", "version"), [("cpu", "8+cpu"), ("half", "9"), (None, "9")])
def test_pip_takes_both_from_one_index(checkout, indexes, closed_port, index, version):
    checkout.env |= {
        "PIP_INDEX_URL": f"{indexes}/default",
        "PIP_EXTRA_INDEX_URL": f"{indexes}/default",
        "PIP_FIND_LINKS": f"{indexes}/default/torchvision/",
        "PIP_NO_CACHE_DIR": "1",
    }
    chosen = f"{indexes}/{index}" if index else closed_port
    checkout.make("install", f"PYTHON={sys.executable}", "INSTALLER=true", f"TORCH_INDEX={chosen}")
    assert checkout.packages() == {f"torch-{version}", f"torchvision-{version}"}

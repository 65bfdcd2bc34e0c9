"""`trustlora export`, `improve` and `certify`."""

import shlex
import tempfile
import time
import zipfile
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from trustlora.cli.options import option
from trustlora.cli.output import printable, progress_bars, say
from trustlora.cli.remote import DEFAULT_URL, Url, connected
from trustlora.errors import Conflict, TrustLoraError
from trustlora.settings import DEFAULT_MODEL, DEFAULT_TENANT

if TYPE_CHECKING:
    from trustlora.client import Client

_LOOK_SECONDS = 0.5
_Name = Annotated[str, typer.Argument(help="The model.")]


def export(
    out: Annotated[Path, option("out", "A new or empty folder.")],
    tenant: Annotated[str, option("tenant", "Whose pictures.")] = DEFAULT_TENANT,
    url: Url = DEFAULT_URL,
) -> None:
    """Save a tenant's labelled pictures from a running service, as a folder that `fit` reads."""
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise Conflict(f"{out} is not an empty folder. Pass a new one.")
    out.parent.mkdir(parents=True, exist_ok=True)
    with connected(url, tenant) as client, tempfile.TemporaryDirectory(dir=out.parent) as work:
        client.export(file := Path(work, "export.zip"))
        with zipfile.ZipFile(file) as archive:
            archive.extractall(out)
            tops = [name.partition("/")[0] for name in archive.namelist()]
    trains, tests = (tops.count(own) + tops.count(f"unknown-{own}") for own in ("train", "test"))
    print(f"Saved {trains:,} pictures that may train, and {tests:,} that are kept to certify.")
    outliers = ["--outliers", str(out / "unknown-train")] if "unknown-train" in tops else []
    command = shlex.join(["trustlora", "fit", str(out), *outliers, "--out", "MODEL"])
    print(printable(f"Train on them with: {command}"))


def improve(
    name: _Name = DEFAULT_MODEL,
    quick: Annotated[bool, typer.Option("--quick", help="Fit only a new head.")] = False,
    tenant: Annotated[
        list[str] | None, typer.Option("--tenant", help="Whose pictures train. Default: all.")
    ] = None,
    url: Url = DEFAULT_URL,
) -> None:
    """Have a running service make and certify a model's next version from reviewed pictures."""
    with connected(url) as client:
        _follow(client, client.improve(name, quick=quick or None, tenants=tenant), url)


def certify(
    name: Annotated[str, typer.Argument(help="The model.", show_default=False)],
    version: Annotated[int, typer.Argument(help="Its number.", show_default=False)],
    tenant: Annotated[
        list[str] | None, typer.Option("--tenant", help="Who is tested. Default: all.")
    ] = None,
    url: Url = DEFAULT_URL,
) -> None:
    """Test a version on each tenant's kept, audited pictures."""
    with connected(url) as client:
        _follow(client, client.certify(name, version, tenants=tenant), url)


def _follow(client: "Client", id: str, url: str) -> None:
    say(f"The job is {id}. Ctrl+C cancels it.")
    try:
        with progress_bars(transient=True) as progress:
            bar = progress.add_task("Waiting", total=100)
            while not (job := client.job(id)).has_ended:
                step = job.step or "Waiting"
                progress.update(bar, completed=round(100 * job.progress), description=step)
                time.sleep(_LOOK_SECONDS)
    except KeyboardInterrupt:
        job = client.cancel(id)
    for line in (*job.notes, *(f"{own.tenant}: {own.summary}" for own in job.certificates)):
        print(printable(line))
    if job.error:
        raise TrustLoraError(job.error)
    if job.version != next(own.live for own in client.models() if own.name == job.model):
        address = "" if url == DEFAULT_URL else f" --url {url}"
        print(f"Version {job.version} of {job.model} is staged. See what it would change with:")
        print(f"trustlora promote {job.model} {job.version} --dry-run{address}")

"""`trustlora push`, `promote` and `rollback`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from trustlora.cli.remote import DEFAULT_URL, Url, connected, print_impact
from trustlora.settings import DEFAULT_MODEL

if TYPE_CHECKING:
    from trustlora.client.replies import Switch

# None of these has a variable, so that nothing left in a shell can change what goes live.
_Name = Annotated[str, typer.Argument(help="The model.", show_default=False)]
_DryRun = Annotated[bool, typer.Option("--dry-run", help="Show the impact, and change nothing.")]


def push(
    model: Annotated[Path, typer.Argument(help="A model folder, or a zip.", show_default=False)],
    name: Annotated[str, typer.Option("--name", help="The model to add it to.")] = DEFAULT_MODEL,
    url: Url = DEFAULT_URL,
) -> None:
    """Upload a version to a running service. A model's first goes live, and others wait."""
    with connected(url) as client:
        done = client.push(model, name)
    if done.live == done.version:
        print(f'Version {done.version} of {name} is live. A policy uses it as "model": "{name}".')
        return
    same = f" It has the same files as version {done.same_as}." if done.same_as else ""
    address = "" if url == DEFAULT_URL else f" --url {url}"
    print(f"Version {done.version} of {name} is staged, and version {done.live} stays live.{same}")
    print(f"Make it live with: trustlora promote {name} {done.version}{address}")


def promote(
    name: _Name,
    version: Annotated[int, typer.Argument(help="Its number.", show_default=False)],
    force: Annotated[bool, typer.Option("--force", help="Even if it hurts a tenant.")] = False,
    dry_run: _DryRun = False,
    url: Url = DEFAULT_URL,
) -> None:
    """Make a version live, unless a tenant would lose its certificate or reject everything."""
    with connected(url) as client:
        _report(done := client.promote(name, version, force=force, dry_run=dry_run), dry_run)
    if dry_run and done.hurt and not force:
        print("It would be refused, unless you pass --force.")
        raise typer.Exit(1)


def rollback(name: _Name, dry_run: _DryRun = False, url: Url = DEFAULT_URL) -> None:
    """Make the version that was live before live again."""
    with connected(url) as client:
        _report(client.rollback(name, dry_run=dry_run), dry_run)


def _report(done: "Switch", dry_run: bool) -> None:
    print_impact(done.impact, done.hurt)
    version = f"Version {done.live} of {done.name}"
    if done.live == done.previous:
        print(f"{version} was live already.")
    else:
        print(f"{version} {'would be' if dry_run else 'is'} live, in the place of {done.previous}.")
    if dry_run:
        print("Nothing changed, since this is a dry run.")

"""`trustlora merge`."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from trustlora.cli.options import (
    DatabaseUrl,
    DeviceOption,
    ModelFolder,
    Seed,
    StateDir,
    database_at,
    option,
)
from trustlora.cli.output import progress_bars, say
from trustlora.cli.uploads import describe_upload, upload_name
from trustlora.errors import InvalidAdapter, InvalidInput, some

if TYPE_CHECKING:
    from trustlora.lora.adapter import Adapter
    from trustlora.model.folder import Model
    from trustlora.training.merging.merge import Closeness, Merged


def merge(
    model: ModelFolder,
    source: Annotated[
        list[str],
        option("source", "ADAPTER=DIR: an adapter's name or folder, and its images. Repeatable."),
    ],
    method: Annotated[
        Literal["sourcejs", "entropy", "uniform", "ties"], option("method", "How to merge.")
    ] = "sourcejs",
    per_layer: Annotated[
        bool, option("per-layer", "Learn a coefficient for each layer too. Needs --out.")
    ] = False,
    out: Annotated[Path | None, option("out", "Write one merged adapter here.")] = None,
    images: Annotated[int, option("images", "Of each source.", min=8)] = 128,
    steps: Annotated[int, option("steps", "Of learning.", min=1)] = 300,
    state_dir: StateDir = None,
    database_url: DatabaseUrl = None,
    seed: Seed = 0,
    device: DeviceOption = "auto",
    overwrite: Annotated[bool, option("overwrite", "Replace an adapter in OUT.")] = False,
) -> None:
    """Merge adapters, from unlabelled images of their sources. Prints `weights` for a policy."""
    from trustlora.datasets.listing import list_unlabelled
    from trustlora.lora.peft_files import write_adapter
    from trustlora.model.folder import load_model
    from trustlora.model.manifest import read_manifest
    from trustlora.model.network import pick_device
    from trustlora.training.destination import check_free_for_adapter
    from trustlora.training.merging.merge import Merger, sample_source

    _check_method(method, per_layer, out)
    manifest, folders = read_manifest(model), _parse_sources(source)
    if out:
        check_free_for_adapter(out, model, manifest, may_replace=overwrite)
        if out.resolve() in {Path(name).resolve() for name in folders}:
            raise InvalidInput(f"{out} is one of the adapters to merge. Pick another --out.")
    entries = {name: list_unlabelled(folder) for name, folder in folders.items()}
    loaded = load_model(model, pick_device(device))
    served = _served_adapters(loaded, state_dir, database_url)
    sources = {}
    for given, folder in folders.items():
        name, adapter = _find(given, served, loaded)
        if name in sources:
            raise InvalidInput(f"Two of the adapters would be named {name}. Rename one's folder.")
        sources[name] = (adapter, sample_source(loaded, folder, entries[given], images, seed, say))
    with progress_bars(transient=True) as progress:
        merger = Merger(loaded.network, sources, progress)
        merged = merger.merge(method, per_layer=per_layer, steps=steps, seed=seed)
        if out:
            write_adapter(out, merged.adapter, loaded.layers, manifest.backbone.name)
        closeness = merger.closeness(merged.adapter)
    say(_describe(merged, closeness))
    if out:
        say(describe_upload(out))
        weights = {upload_name(out): 1.0}
    else:
        assert merged.coefficients is not None
        for given in folders.keys() - served.keys():
            say(describe_upload(Path(given)))
        weights = {
            n: round(float(c), 2) for n, c in zip(sources, merged.coefficients[0], strict=True)
        }
    # Or α would add the model's own two, which the merge did not allow for.
    print(json.dumps({"weights": dict.fromkeys(loaded.adapters, 0.0) | weights}))


def _check_method(method: str, per_layer: bool, out: Path | None) -> None:
    if per_layer and method in ("uniform", "ties"):
        raise InvalidInput(
            f"--per-layer is for --method sourcejs or entropy. {method} learns nothing."
        )
    if out is None and (per_layer or method == "ties"):
        flag = "--per-layer" if per_layer else "--method ties"
        raise InvalidInput(f"A policy's weights cannot express {flag}. Pass --out for one adapter.")


def _parse_sources(sources: list[str]) -> dict[str, Path]:
    folders = {}
    for text in sources:
        adapter, _, folder = text.partition("=")
        if not (adapter and folder):
            raise InvalidInput(f"--source {text!r} is not like ADAPTER=DIR.")
        if adapter in folders:
            raise InvalidInput(f"--source names {adapter} twice. Put its images in one folder.")
        folders[adapter] = Path(folder).expanduser()  # A shell leaves a ~ after = as it is.
    if len(folders) < 2:
        raise InvalidInput("Merging takes two adapters or more. Repeat --source.")
    return folders


def _served_adapters(
    model: "Model", state_dir: Path | None, database_url: str | None
) -> dict[str, "Adapter"]:
    from trustlora.registry.adapters import AdapterRegistry
    from trustlora.registry.catalog import Catalog
    from trustlora.store.copies import scratch_copy

    location = database_at(state_dir, database_url) if state_dir or database_url else None
    # A container names a state folder, whether or not a service has used it.
    if location is None or (isinstance(location, Path) and not location.is_file()):
        return dict(model.adapters)
    with scratch_copy(location) as database:
        adapter_set = Catalog(database).version_like(model).adapter_set
        return dict(AdapterRegistry(model, database, adapter_set).active)


def _find(given: str, served: dict[str, "Adapter"], model: "Model") -> tuple[str, "Adapter"]:
    """With the name that a policy would call it by."""
    from trustlora.lora.peft_files import CONFIG_FILE, read_adapter

    if given in served:
        return given, served[given]
    if not Path(given, CONFIG_FILE).is_file():
        names = f", nor one of {some(sorted(served))}" if served else ""
        raise InvalidInput(
            f"{given} is not a folder with an {CONFIG_FILE}{names}. For an uploaded adapter, pass "
            "the service's --state-dir or --database-url."
        )
    try:
        return upload_name(Path(given)), read_adapter(Path(given), model.layers)
    except InvalidAdapter as error:
        raise InvalidAdapter(f"{given} does not fit the model. {error}") from None


def _describe(merged: "Merged", closeness: dict[str, "Closeness"]) -> str:
    lines = []
    for column, (name, own) in enumerate(closeness.items()):
        share = ""
        if merged.coefficients is not None:
            low, high = (f"{c:.2f}" for c in merged.coefficients[:, column].aminmax())
            share = f"coefficient {low}{f' to {high}' * (low != high)}; "
        lines.append(
            f"{name}: {share}the merge gives its label on {own.same_label:.0%} of its images, with "
            f"a JS divergence of {own.divergence:.3f}."
        )
    return "\n".join(lines)

"""The `trustlora adapt` command, which trains one more adapter for a model."""

from pathlib import Path
from typing import Annotated, Literal

from trustlora.cli.options import (
    DeviceOption,
    ModelFolder,
    Recipe,
    Seed,
    UnknownClass,
    build,
    option,
)
from trustlora.cli.output import progress_bars, say
from trustlora.cli.uploads import describe_upload


def adapt(
    model: ModelFolder,
    data: Annotated[
        Path, option("data", "Labelled images, of some or all of the model's classes.")
    ],
    out: Annotated[Path, option("out", "Where to write the adapter.")],
    objective: Annotated[
        Literal["task", "covariate", "semantic"],
        option("objective", "Learn these images, withstand damage, or reject unknown classes."),
    ] = "task",
    recipe: Recipe = None,
    outliers: Annotated[
        Path | None, option("outliers", "For semantic: images of no class. Default: synthetic.")
    ] = None,
    unknown_class: UnknownClass = None,
    epochs: Annotated[float, option("epochs", "Passes over the images.")] = 3,
    rank: Annotated[
        int | None, option("rank", "Default: 8, or 4 for semantic and the paper's.")
    ] = None,
    seed: Seed = 0,
    device: DeviceOption = "auto",
    overwrite: Annotated[bool, option("overwrite", "Replace an adapter in OUT.")] = False,
) -> None:
    """Train one more adapter for a model. If it is interrupted, the same command resumes."""
    from trustlora.training.adapt import AdaptOptions
    from trustlora.training.adapt import adapt as run_adapt

    given = {name: value for name, value in locals().items() if name in AdaptOptions.model_fields}
    options = build(AdaptOptions, given | {"unknown_class": unknown_class or []})
    with progress_bars() as progress:
        run_adapt(options, progress, say)
    say(describe_upload(out))

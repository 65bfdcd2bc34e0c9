"""What forked processes find already imported."""

import gc
from importlib import import_module

gc.disable()
for name in (
    *("trustlora.cli.main", "trustlora.api.server", "trustlora.api.front_ends.app"),
    *("transformers.models.dinov2.modeling_dinov2", "transformers.models.auto.modeling_auto"),
    *("uvicorn.loops.auto", "httpx", "trustlora.training.improve"),
):
    import_module(name)
gc.freeze()  # Or a fork's first collection would copy all of their memory.
gc.enable()

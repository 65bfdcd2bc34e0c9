"""A calibration table as one safetensors file."""

import json
from dataclasses import fields
from pathlib import Path

import numpy as np
from safetensors import safe_open
from safetensors.numpy import save

from trustlora.decision.scores import Scorer
from trustlora.decision.table import Table

_COLUMNS = {
    "kinds": np.int8,
    "certifies": np.bool_,
    "labels": np.int16,
    "predicted": np.int16,
    "fused": np.float32,
    "msp": np.float32,
}
_FACTS = ("mix", "coefficients", "real_unknowns", "draw_seed")


def write_table(path: Path, table: Table) -> None:
    arrays = {name: getattr(table, name).astype(dtype) for name, dtype in _COLUMNS.items()}
    for field in fields(Scorer):
        arrays[f"scorer.{field.name}"] = np.ascontiguousarray(getattr(table.scorer, field.name))
    facts = json.dumps({name: getattr(table, name) for name in _FACTS})
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(save(arrays, {"table": facts}))


def read_table(path: Path) -> Table:
    with safe_open(path, "np") as file:
        scorer = Scorer(**{f.name: file.get_tensor(f"scorer.{f.name}") for f in fields(Scorer)})
        columns = {name: file.get_tensor(name) for name in _COLUMNS}
        return Table(scorer=scorer, **columns, **json.loads(file.metadata()["table"]))

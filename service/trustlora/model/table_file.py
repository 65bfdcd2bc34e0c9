"""A calibration table as one safetensors file, which may also hold a TRUST reference."""

import json
from dataclasses import asdict
from typing import Any

import numpy as np
from safetensors.numpy import load, save

from trustlora.decision.scorer import SCORER_ARRAYS, Scorer
from trustlora.decision.table import Table
from trustlora.decision.trust import TrustReference, TrustSettings
from trustlora.lora.peft_files import metadata_of

_COLUMNS = {
    "kinds": np.int8,
    "certifies": np.bool_,
    "fits": np.bool_,
    "labels": np.int16,
    "predicted": np.int16,
    "fused": np.float32,
    "msp": np.float32,
}
_FACTS = ("mix", "coefficients", "real_unknowns", "draw_seed", "unseen")


def serialise_table(table: Table) -> bytes:
    arrays = {name: getattr(table, name).astype(dtype) for name, dtype in _COLUMNS.items()}
    for name in SCORER_ARRAYS:
        arrays[f"scorer.{name}"] = np.ascontiguousarray(getattr(table.scorer, name))
    facts = {name: getattr(table, name) for name in _FACTS}
    if table.own:
        arrays |= {f"own.{name}": scores.astype(np.float32) for name, scores in table.own.items()}
        facts["own_scores"] = table.scorer.own_scores
    if table.trust is not None:
        arrays |= _reference_arrays(table.trust)
    return save(arrays, {"table": json.dumps(facts)})


def parse_table(content: bytes) -> Table:
    arrays = load(content)
    if "fits" not in arrays:  # Format 1 has no groups, and its score no weaker signal.
        arrays["fits"] = ~arrays["certifies"]
        arrays |= {"scorer.usual": np.ones((2, 2)), "scorer.weaker": np.zeros(1)}
    facts = json.loads(metadata_of(content)["table"])
    own = {name: arrays[f"own.{name}"] for name in facts.pop("own_scores", ())}
    scorer = Scorer(own_scores=tuple(own), **{n: arrays[f"scorer.{n}"] for n in SCORER_ARRAYS})
    columns: dict[str, Any] = {name: arrays[name] for name in _COLUMNS}
    trust = parse_reference(content) if "trust.scores" in arrays else None
    return Table(scorer=scorer, trust=trust, own=own, **columns, **facts)


def serialise_reference(reference: TrustReference) -> bytes:
    return save(_reference_arrays(reference))


def parse_reference(content: bytes) -> TrustReference:
    arrays = load(content)
    settings = TrustSettings(**json.loads(arrays["trust.settings"].tobytes()))
    return TrustReference(settings, arrays["trust.scores"], arrays["trust.kinds"])


def _reference_arrays(reference: TrustReference) -> dict[str, Any]:
    # Not a second metadata key, as safetensors writes those in no fixed order.
    settings = np.frombuffer(json.dumps(asdict(reference.settings)).encode(), np.uint8)
    kinds = reference.kinds.astype(np.int8)
    return {"trust.scores": reference.scores, "trust.kinds": kinds, "trust.settings": settings}

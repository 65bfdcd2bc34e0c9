"""A calibration table as one safetensors file.

It may also hold its columns in int8, and a TRUST reference. Earlier releases pass over arrays
that they do not know.
"""

import json
from dataclasses import asdict, replace
from typing import Any

import numpy as np
from safetensors.numpy import load, save

from trustlora.decision.scorer import SCORER_ARRAYS, Scorer
from trustlora.decision.scores import SCORE_NAMES, ScoreName
from trustlora.decision.table import Table
from trustlora.decision.trust import TrustReference, TrustSettings
from trustlora.lora.peft_files import metadata_of

_COLUMNS = {
    "kinds": np.int8,
    "certifies": np.bool_,
    "fits": np.bool_,
    "labels": np.int16,
    "predicted": np.int16,
}
_FACTS = ("mix", "coefficients", "real_unknowns", "draw_seed", "unseen")


def serialise_table(table: Table) -> bytes:
    arrays = {name: getattr(table, name).astype(dtype) for name, dtype in _COLUMNS.items()}
    for name in SCORER_ARRAYS:
        arrays[f"scorer.{name}"] = np.ascontiguousarray(getattr(table.scorer, name))
    for score, column in table.scores.items():
        arrays[_array_name(score, table.scorer)] = column.astype(np.float32)
    if table.int8:
        arrays["int8.predicted"] = table.int8.predicted.astype(_COLUMNS["predicted"])
        arrays |= {
            f"int8.{name}": own.astype(np.float32) for name, own in table.int8.scores.items()
        }
    facts = {name: getattr(table, name) for name in _FACTS}
    facts |= {name: True for name in ("is_small", "has_left_out") if getattr(table, name)}
    if table.scorer.head_scores:
        facts["own_scores"] = table.scorer.head_scores
    if table.trust is not None:
        arrays |= _reference_arrays(table.trust)
    return save(arrays, {"table": json.dumps(facts)})


def parse_table(content: bytes) -> Table:
    """Reads a table of any format. It has those of today's scores that the file has."""
    arrays = load(content)
    if "fits" not in arrays:  # Format 1 has no groups, and its score no weaker signal.
        arrays["fits"] = ~arrays["certifies"]
        arrays |= {"scorer.usual": np.ones((2, 2)), "scorer.weaker": np.zeros(1)}
    facts = json.loads(metadata_of(content)["table"])
    fitted = {name: arrays[f"scorer.{name}"] for name in SCORER_ARRAYS}
    scorer = Scorer(head_scores=tuple(facts.pop("own_scores", ())), **fitted)
    scores = {n: arrays[key] for n in SCORE_NAMES if (key := _array_name(n, scorer)) in arrays}
    columns: dict[str, Any] = {name: arrays[name] for name in _COLUMNS}
    trust = parse_reference(content) if "trust.scores" in arrays else None
    table = Table(scorer=scorer, trust=trust, scores=scores, **columns, **facts)
    if "int8.predicted" not in arrays:
        return table
    int8_scores = {name: arrays[f"int8.{name}"] for name in scores}
    return replace(table, int8=table.as_int8(arrays["int8.predicted"], int8_scores))


def _array_name(score: ScoreName, scorer: Scorer) -> str:
    return f"own.{score}" if score in scorer.head_scores else score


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

"""PEFT's adapter_config.json: the rank and scale of each layer, and what cannot be merged."""

import math
from collections.abc import Mapping
from functools import cached_property
from typing import Any, Literal, TypeVar

import re2
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from trustlora.errors import InvalidAdapter, describe
from trustlora.lora.adapter import Layer

MAX_CONFIG_BYTES = 1 << 20
_MAX_PATTERNS = 2000
_MAX_PATTERN_LENGTH = 300
_PATTERN_MEMORY = 2 << 20

_NOT_ADDITIVE = {
    "use_dora": "DoRA rescales the base weights",
    "use_qalora": "QA-LoRA pools a layer's inputs",
    "use_bdlora": "BD-LoRA has block-diagonal factors",
    "lora_bias": "it adds a bias",
    "trainable_token_indices": "it replaces embeddings",
    "target_parameters": "it adapts bare parameters",
    "layer_replication": "it repeats layers",
    "alora_invocation_tokens": "aLoRA acts on some tokens only",
    "arrow_config": "Arrow routes between adapters",
    "kasa_config": "KaSA truncates the base weights",
}
# The others (PiSSA, OLoRA, LoftQ, CorDA and their like) alter the base weights before training.
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")

_Value = TypeVar("_Value")


class PeftConfig(BaseModel):
    """The fields of adapter_config.json that set each layer's rank and scale."""

    model_config = ConfigDict(extra="allow", allow_inf_nan=False)

    peft_type: Literal["LORA"]
    r: int = Field(8, gt=0)
    lora_alpha: float = 8
    use_rslora: bool = False
    rank_pattern: dict[str, int] | None = Field(None, max_length=_MAX_PATTERNS)
    alpha_pattern: dict[str, float] | None = Field(None, max_length=_MAX_PATTERNS)
    # fan_in_fan_out is left unread, as PEFT overrides it on every layer type that we adapt.

    def rank(self, layer: Layer) -> int:
        return self._look_up("rank_pattern", layer, self.r)

    def scale(self, layer: Layer) -> float:
        rank, alpha = self.rank(layer), self._look_up("alpha_pattern", layer, self.lora_alpha)
        return alpha / (math.sqrt(rank) if self.use_rslora else rank)

    @cached_property
    def _compiled(self) -> dict[str, Any]:
        fields = ("rank_pattern", "alpha_pattern")
        return {field: _compile(field, getattr(self, field) or {}) for field in fields}

    def _look_up(self, field: str, layer: Layer, default: _Value) -> _Value:
        """A layer's value in `field`. As in PEFT, the first pattern that ends its path wins."""
        if not (values := getattr(self, field)):
            return default
        match = self._compiled[field].Match
        hits = [hit for path in (layer.name, *layer.aliases) for hit in match(path) or ()]
        return list(values.values())[min(hits)] if hits else default


def _compile(field: str, patterns: Mapping[str, object]) -> Any:
    """Compiles patterns with RE2, which matches in linear time, so no upload stalls the server."""
    options = re2.Options()
    options.log_errors = False
    options.max_mem = _PATTERN_MEMORY * (1 + len(patterns) // 100)
    compiled = re2.Set.FullMatchSet(options)
    for pattern in patterns:
        try:
            is_long = len(pattern) > _MAX_PATTERN_LENGTH
            if is_long or re2.compile(pattern, options).programsize > 1000:
                raise re2.error("too large")
            compiled.Add(rf"(?:.*\.)?(?:{pattern})")
        except re2.error:
            raise InvalidAdapter(
                f"{field} has the pattern {pattern[:80]!r}, which is invalid, too large, or uses "
                "look-around or back-references. Name the modules more plainly."
            ) from None
    try:
        compiled.Compile()
    except re2.error:
        raise InvalidAdapter(f"{field} is too large. Name the modules more plainly.") from None
    return compiled


def parse_config(text: bytes) -> PeftConfig:
    if len(text) > MAX_CONFIG_BYTES:
        raise InvalidAdapter("The config is over 1 MiB. Are `config` and `weights` swapped?")
    try:
        config = PeftConfig.model_validate_json(text.removeprefix(b"\xef\xbb\xbf"))
    except ValidationError as error:
        raise InvalidAdapter(
            f"The config is not a LoRA adapter_config.json. {describe(error.errors())}"
        ) from None
    options = config.model_extra or {}
    if options.get("modules_to_save"):
        raise InvalidAdapter(
            "modules_to_save is set: it replaces whole modules, such as the head, so it is a "
            "classifier of its own. Make a model of it with `trustlora fit DATA --backbone "
            "ITS_FOLDER`."
        )
    for option, reason in _NOT_ADDITIVE.items():
        if options.get(option):
            raise InvalidAdapter(f"{option} is set: {reason}, which is not a plain sum of deltas.")
    if options.get("bias") not in (None, "none"):
        raise InvalidAdapter('bias is not "none": trained biases are not a plain sum of deltas.')
    if (start := options.get("init_lora_weights", True)) not in _PLAIN_STARTS:
        raise InvalidAdapter(
            f"init_lora_weights is {str(start)[:40]!r}, which may alter the base weights. "
            "Save it as a plain LoRA (PEFT's path_initial_model_for_weight_conversion)."
        )
    return config

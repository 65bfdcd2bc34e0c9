"""The text side of CLIP or SigLIP: a context and each class's name in, a head out."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from trustlora.engine.cpu import has_bfloat16
from trustlora.errors import InvalidInput, InvalidModel
from trustlora.model.heads import TextHead
from trustlora.model.source import Source

CONTEXT_TOKENS = 16
_TEMPLATE = "a photo of a"
# Tuning starts from its last tokens. A few shots take too few steps to recover from random ones.
_START = f"this is a clear and simple picture that shows one thing and it is {_TEMPLATE}"
# More prompts than this are run again in the backward pass, to bound the memory.
_PROMPTS_AT_ONCE = 32


class TextTower:
    """A frozen text encoder that embeds each class's name after a context `(tokens, width)`."""

    def __init__(self, source: Source, labels: Sequence[str], device: torch.device) -> None:
        self._model, self._tokenizer = _load(source.with_tokenizer())
        self._model.to(device)
        self._embedding = self._model.text_model.embeddings.token_embedding
        self._length = self._model.config.text_config.max_position_embeddings
        *self._opening, self._end = self._tokenizer("")["input_ids"]
        self._names = self._tokenise(labels, source.name)
        self.is_clip = self._model.config.model_type == "clip"
        self.scale = float(self._model.logit_scale.exp())
        self._bias = float(getattr(self._model, "logit_bias", 0))

    @property
    def template(self) -> Tensor:
        """The context "a photo of a", which needs no tuning."""
        return self._embedding.weight[self._tokens(_TEMPLATE)]

    @property
    def start(self) -> Tensor:
        """The context that tuning starts from."""
        return self._embedding.weight[self._tokens(_START)[-CONTEXT_TOKENS:]]

    def __call__(self, context: Tensor) -> Tensor:
        """`(classes, width)`: a unit vector for each class."""
        rows = [[*self._opening, *[self._end] * len(context), *n, self._end] for n in self._names]
        # SigLIP reads the last position of a text that is padded in full. CLIP reads the end mark.
        length = max(map(len, rows)) if self.is_clip else self._length
        pad = self._tokenizer.pad_token_id
        padded = [row + [pad] * (length - len(row)) for row in rows]
        ids = torch.tensor(padded, device=context.device)
        ids[:, self._span(context)] = self._tokens(_TEMPLATE)[0]
        if len(ids) <= _PROMPTS_AT_ONCE:
            return self._encode(ids, context)
        encode = partial(checkpoint, self._encode, use_reentrant=False)
        return torch.cat([encode(piece, context) for piece in ids.split(_PROMPTS_AT_ONCE)])

    def for_gradients(self, context: Tensor) -> Tensor:
        """The class vectors, in bfloat16 on a CPU that has it, which tunes nearly three times as
        fast.
        """
        with torch.autocast("cpu", torch.bfloat16, enabled=context.is_cpu and has_bfloat16()):
            return self(context).float()

    @torch.no_grad()
    def head(self, context: Tensor) -> TextHead:
        weight = self.scale * self(context)
        head = TextHead.of({"weight": weight, "bias": torch.full((len(weight),), self._bias)})
        return head.requires_grad_(False).to(context.device)

    def _span(self, context: Tensor) -> slice:
        return slice(len(self._opening), len(self._opening) + len(context))

    def _encode(self, ids: Tensor, context: Tensor) -> Tensor:
        def put_context(_: object, __: object, embeddings: Tensor) -> Tensor:
            embeddings[:, self._span(context)] = context
            return embeddings

        with self._embedding.register_forward_hook(put_context):
            pooled = self._model.text_model(input_ids=ids).pooler_output
        projection = getattr(self._model, "text_projection", None)
        return functional.normalize(projection(pooled) if projection else pooled, dim=1)

    def _tokens(self, text: str) -> list[int]:
        encoded = self._tokenizer(text, add_special_tokens=False, split_special_tokens=True)
        return encoded["input_ids"]

    def _tokenise(self, labels: Sequence[str], backbone: str) -> list[list[int]]:
        room = self._length - len(self._opening) - CONTEXT_TOKENS - 1
        owners: dict[tuple[int, ...], str] = {}
        for label in labels:
            tokens = tuple(self._tokens(f"{label.replace('_', ' ')}."))
            if sum(map(str.isalpha, label)) <= sum(map(str.isdigit, label)) / 4:
                problem = "is not words"
            elif self._tokenizer.unk_token_id in tokens:
                problem = f"has letters that {backbone} does not know"
            elif len(tokens) > room:
                problem = f"is {len(tokens)} tokens long, and there is room for {room}"
            elif tokens in owners:
                problem = f"reads the same as {owners[tokens]!r}"
            else:
                owners[tokens] = label
                continue
            raise InvalidInput(
                f"A prompt reads each class's name, and {label[:80]!r} {problem}. Rename the class "
                "to say what its images show, or use --method trustlora."
            )
        return list(map(list, owners))


def _load(source: Source) -> tuple[Any, Any]:
    import transformers

    try:
        model, report = transformers.AutoModel.from_pretrained(
            source.folder, dtype=torch.float32, use_safetensors=True, output_loading_info=True
        )
        tokenizer = transformers.AutoTokenizer.from_pretrained(source.folder)
    except Exception as error:  # The library raises many types for a folder that it dislikes.
        cause = str(error).strip().partition("\n")[0]
        raise InvalidModel(f"The text side of {source.name} cannot be loaded: {cause}") from error
    if report["missing_keys"]:
        raise InvalidModel(f"{source.name} has no weights for {min(report['missing_keys'])}.")
    del model.vision_model
    return model.eval().requires_grad_(False), tokenizer

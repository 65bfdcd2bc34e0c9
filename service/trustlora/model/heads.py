"""Classification heads: from a backbone's features to logits, and to any scores of their own."""

from collections.abc import Mapping
from typing import ClassVar, Self

from torch import Tensor, nn
from torch.nn import functional

from trustlora.decision.scores import ScoreName
from trustlora.model.backbone import Backbone
from trustlora.model.manifest import HeadKind

Outputs = tuple[Tensor, ...]
"""A network's outputs in float32, each with a row for each image: logits `(n, classes)`, features
`(n, width)`, then an `(n,)` tensor for each of the head's `score_names`."""


def embed(backbone: Backbone, images: Tensor, *, with_patches: bool) -> tuple[Tensor, ...]:
    """What a head reads, in float32: features `(n, width)`, and perhaps `(n, patches, width)`."""
    parts = backbone.with_patches(images) if with_patches else [backbone(images)]
    return tuple(part.float() for part in parts)


class Head(nn.Linear):
    """A linear classifier on the backbone's features, and the base class of the other heads."""

    kind: ClassVar[HeadKind] = "linear"
    score_names: ClassVar[tuple[ScoreName, ...]] = ()
    reads_patches: ClassVar[bool] = False

    @classmethod
    def of(cls, tensors: Mapping[str, Tensor]) -> Self:
        head = cls(tensors["weight"].shape[1], len(tensors["weight"]))
        head.load_state_dict(tensors)
        return head

    def read(self, backbone: Backbone, images: Tensor) -> Outputs:
        """Runs the backbone and this head on normalised images, `(n, 3, size, size)`."""
        return self.outputs(*embed(backbone, images, with_patches=self.reads_patches))

    def outputs(self, features: Tensor, *patches: Tensor) -> Outputs:
        """The network's outputs, from what `embed` gave."""
        return self(features), features


class TextHead(Head):
    """A vision-language model's head: each row is a class's text embedding, times the scale."""

    kind = "text"
    score_names = ("mcm", "gl_mcm")
    reads_patches = True

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(functional.normalize(input, dim=-1))

    def outputs(self, features: Tensor, *patches: Tensor) -> Outputs:
        return self(features), features, *self.scores(features, *patches)

    def scores(self, features: Tensor, patches: Tensor) -> tuple[Tensor, Tensor]:
        """MCM and GL-MCM, from features `(n, width)` and patches `(n, patches, width)`."""
        classes = functional.normalize(self.weight, dim=1).T
        whole, local = (
            (functional.normalize(vectors, dim=-1) @ classes).softmax(-1).flatten(1).amax(1)
            for vectors in (features, patches)
        )
        return whole, whole + local


class NeighbourHead(Head):
    """A linear head that computes `knn` from a `(images, width)` bank of unit training features."""

    kind = "neighbours"
    score_names = ("knn",)
    bank: Tensor
    _k: int

    @classmethod
    def of(cls, tensors: Mapping[str, Tensor]) -> Self:
        head = super().of({name: tensors[name] for name in ("weight", "bias")})
        head.register_buffer("bank", tensors["bank"])
        head.register_buffer("k", tensors["k"])
        head._k = int(tensors["k"])  # Reading the tensor would stall a CUDA graph.
        if tensors["bank"].shape[1:] != (head.in_features,) or not 0 < head._k <= len(head.bank):
            raise ValueError("its neighbours do not fit its features")
        return head

    def outputs(self, features: Tensor, *patches: Tensor) -> Outputs:
        cosines = functional.normalize(features, dim=1) @ self.bank.T
        kth = cosines.topk(self._k, dim=1).values[:, -1]
        return self(features), features, -(2 - 2 * kth).clamp_min(1e-12).sqrt()


HEADS = {head.kind: head for head in (Head, TextHead, NeighbourHead)}

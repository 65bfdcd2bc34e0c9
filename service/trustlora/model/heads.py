"""From a backbone's features to logits, and to any scores that a training method brings.

Such scores travel as extra columns at the end of the features, so the engine knows nothing of them.
"""

from collections.abc import Mapping
from typing import ClassVar, Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from trustlora.decision.scores import OwnScore
from trustlora.model.backbone import Backbone
from trustlora.model.manifest import HeadKind


class Head(nn.Linear):
    kind: ClassVar[HeadKind] = "linear"
    own_scores: ClassVar[tuple[OwnScore, ...]] = ()
    reads_patches: ClassVar[bool] = False

    @classmethod
    def of(cls, tensors: Mapping[str, Tensor]) -> Self:
        head = cls(tensors["weight"].shape[1], len(tensors["weight"]))
        head.load_state_dict(tensors)
        return head

    def read(self, backbone: Backbone, images: Tensor) -> tuple[Tensor, Tensor]:
        """Logits, and features with a last column for each of `own_scores`, in float32."""
        features = backbone(images).float()
        return self(features), features


class TextHead(Head):
    """Each row is a class's text embedding, times the vision-language model's scale."""

    kind = "text"
    own_scores = ("mcm", "gl_mcm")
    reads_patches = True

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(functional.normalize(input, dim=-1))

    def read(self, backbone: Backbone, images: Tensor) -> tuple[Tensor, Tensor]:
        features, patches = (part.float() for part in backbone.with_patches(images))
        return self(features), torch.cat([features, self.scores(features, patches)], dim=1)

    def scores(self, features: Tensor, patches: Tensor) -> Tensor:
        """MCM is the top softmax of the cosines (arXiv 2211.13445). GL-MCM adds the top one among
        the patches (arXiv 2304.04521)."""
        classes = functional.normalize(self.weight, dim=1).T
        whole, local = (
            (functional.normalize(vectors, dim=-1) @ classes).softmax(-1).flatten(1).amax(1)
            for vectors in (features, patches)
        )
        return torch.stack([whole, whole + local], dim=1)


class NeighbourHead(Head):
    """Scores by the distance to the k-th nearest training image, on the unit sphere."""

    kind = "neighbours"
    own_scores = ("knn",)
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

    def read(self, backbone: Backbone, images: Tensor) -> tuple[Tensor, Tensor]:
        logits, features = super().read(backbone, images)
        cosines = functional.normalize(features, dim=1) @ self.bank.T
        kth = cosines.topk(self._k, dim=1).values[:, -1:]
        return logits, torch.cat([features, -(2 - 2 * kth).clamp_min(1e-12).sqrt()], dim=1)


HEADS = {head.kind: head for head in (Head, TextHead, NeighbourHead)}

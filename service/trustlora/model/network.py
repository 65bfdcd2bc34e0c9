"""Backbone and head together: pixels in, logits and features out."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from trustlora.cores import limit_library_threads
from trustlora.errors import InvalidInput
from trustlora.images.preprocess import Pixels, Preprocessing
from trustlora.lora.adapter import Adapter
from trustlora.model.backbone import Backbone
from trustlora.model.heads import Head, Outputs


class Network(nn.Module):
    """The whole classifier in eager float32: 8-bit pixels `(n, size, size, 3)` to `Outputs`."""

    mean: Tensor
    std: Tensor

    def __init__(self, backbone: Backbone, head: Head, preprocessing: Preprocessing) -> None:
        super().__init__()
        self.backbone = backbone
        self.head = head
        self.preprocessing = preprocessing
        self.register_buffer("mean", 255 * torch.tensor(preprocessing.mean).view(3, 1, 1))
        self.register_buffer("std", 255 * torch.tensor(preprocessing.std).view(3, 1, 1))
        # Never train mode: BatchNorm's statistics must stay fixed for merging to be exact.
        self.eval().requires_grad_(False)

    @property
    def device(self) -> torch.device:
        return self.mean.device

    def images_at_once(self, at_112_px: int) -> int:
        """A batch size that takes about the memory of `at_112_px` images of 112 px."""
        return max(at_112_px * 112**2 // max(self.preprocessing.input_size, 112) ** 2, 1)

    def normalise(self, pixels: Pixels) -> Tensor:
        images = torch.tensor(pixels, device=self.device).permute(0, 3, 1, 2)
        return (images.float() - self.mean) / self.std

    def forward(self, pixels: Pixels) -> Outputs:
        return self.head.read(self.backbone, self.normalise(pixels))

    def absorb(self, adapter: Adapter) -> None:
        """Make a task delta part of the base, for good."""
        for name, factors in adapter.factors.items():
            weight = self.backbone.layer(name).weight
            weight.data = weight.data + factors.delta().to(self.device)


def pick_device(choice: str) -> torch.device:
    """The device to run on, with the libraries set up for it. Every command begins here."""
    limit_library_threads()
    if choice == "cuda" and not torch.cuda.is_available():
        cause = (
            f"finds no GPU with a driver for CUDA {torch.version.cuda}. See what nvidia-smi says"
            if torch.version.cuda
            else "was built without CUDA. Run `make install EXTRAS=gpu`"
        )
        raise InvalidInput(f"--device cuda was asked for, but torch {cause}, or use --device cpu.")
    if choice == "cpu" or not torch.cuda.is_available():
        return torch.device("cpu")
    # Convolutions default to TF32, whose scores would not match float32 tables.
    torch.backends.cudnn.allow_tf32 = False
    return torch.device("cuda")


@contextmanager
def tensor_cores() -> Iterator[None]:
    """Allows TF32 products on CUDA. For gradients alone: scores must be in true float32."""
    before = torch.backends.cuda.matmul.allow_tf32
    torch.backends.cuda.matmul.allow_tf32 = True
    try:
        yield
    finally:
        torch.backends.cuda.matmul.allow_tf32 = before

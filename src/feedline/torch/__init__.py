"""For programs that are written around PyTorch's loader, or Hugging Face's Accelerate or `Trainer`."""

from feedline._optional import require as _require

_require("torch", "feedline.torch", extra="torch")

from feedline.torch._accelerate import prepare  # noqa: E402
from feedline.torch._dataloader import DataLoader  # noqa: E402
from feedline.torch._sampler import DistributedSampler  # noqa: E402
from feedline.trainers._transformers import TrainerMixin  # noqa: E402

__all__ = ["DataLoader", "DistributedSampler", "TrainerMixin", "prepare"]

"""Frame-exact video decoding. It needs PyAV, which is imported at first use."""

from feedline.video._clip import Clip
from feedline.video._reader import Reader

__all__ = ["Clip", "Reader"]

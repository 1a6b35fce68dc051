"""Sample-exact audio decoding. It needs soundfile, soxr and PyAV, which are imported at first use."""

from feedline.audio._decode import Decode

__all__ = ["Decode"]

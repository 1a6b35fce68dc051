"""Decoding of images: encoded bytes become cropped, resized and normalised rows of a batch."""

from feedline.image._decode import Decode

__all__ = ["Decode"]

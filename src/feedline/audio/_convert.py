"""Brings samples to another number of channels and another rate."""

import math

import numpy as np

from feedline.audio._recording import Recording, Samples, library
from feedline.storage._media import Media, bad_media

# At the lower of the two rates, the resampler's filter reaches fewer samples than this to each side.
_FILTER_REACH = 160
_LARGEST_GROWTH = 256  # a damaged header's rate could otherwise fill the memory
# Left and right from 5.1, as in ITU-R BS.775: the centre and each side's surround at -3 dB, and no bass channel.
_HALF_POWER = math.sqrt(0.5)
_STEREO = np.array([[1, 0], [0, 1], [_HALF_POWER] * 2, [0, 0], [_HALF_POWER, 0], [0, _HALF_POWER]])
_STEREO = (_STEREO / _STEREO.sum(axis=0)).astype(np.float32)
_VORBIS_ORDER = [0, 2, 1, 4, 5, 3]


def count_at(count: int, stored_rate: int, rate: int) -> int:
    return (2 * count * rate + stored_rate) // (2 * stored_rate)


def convert(samples: Samples, recording: Recording, media: Media, rate: int, channels: int | None) -> Samples:
    if channels not in (None, recording.channels) and recording.channels > 1:
        samples = _mix_down(samples, recording, media, channels)
    if rate > _LARGEST_GROWTH * recording.rate:
        raise bad_media(media, f"has a sample rate of {recording.rate} Hz, too low to resample to {rate:,} Hz")
    if rate != recording.rate:
        count = count_at(len(samples), recording.rate, rate)
        samples = library("soxr").resample(samples, recording.rate, rate, "HQ")[:count]
        if len(samples) < count:  # soxr rounds a half in floating point
            samples = np.pad(samples, ((0, count - len(samples)), (0, 0)))
    return samples if channels in (None, samples.shape[1]) else np.repeat(samples, channels or 1, axis=1)


def read_converted(
    recording: Recording, media: Media, start: int, stop: int, rate: int, channels: int | None
) -> Samples:
    """`convert(recording.read_all(), ...)[start:stop]`, from little more than that part of the file."""
    if start == stop:
        return np.empty((0, channels or recording.channels), np.float32)
    if rate == recording.rate:
        return convert(recording.read(start, stop), recording, media, rate, channels)
    # The read starts at a moment at which both rates have a sample, so the results fall where the whole file's do.
    common = math.gcd(rate, recording.rate)
    margin = _FILTER_REACH * -(-rate // recording.rate)
    periods = max(start - margin, 0) // (rate // common)
    last = min(count_at(stop + margin, rate, recording.rate), recording.length)
    samples = convert(recording.read(periods * (recording.rate // common), last), recording, media, rate, channels)
    return samples[start - periods * (rate // common) :][: stop - start]


def _mix_down(samples: Samples, recording: Recording, media: Media, channels: int | None) -> Samples:
    if channels == 1:
        weights = np.full((recording.channels, 1), 1 / recording.channels, np.float32)
    elif (recording.channels, channels) == _STEREO.shape:
        weights = _STEREO[_VORBIS_ORDER] if recording.has_vorbis_order else _STEREO
    else:
        problem = f"has {recording.channels} channels, which have no standard mix to channels={channels}"
        raise bad_media(media, problem, "give channels=1, or channels=None to mix them yourself")
    # Not a matrix product, which would start threads, and whose rounding would depend on the length.
    mixed = np.zeros((weights.shape[1], len(samples)), np.float32)
    for source, target in zip(*np.nonzero(weights), strict=True):
        mixed[target] += samples[:, source] * weights[source, target]
    return mixed.T

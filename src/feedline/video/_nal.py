"""Reads the unit headers of H.264 and HEVC packets, to prove where decoding can start and what it can leave out."""

import re
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

_START_CODE = b"\0\0\1"
_NEVER = -1


class UnitScan:
    """Takes one stream's packets in decoding order."""

    def __init__(self, codec: str, extradata: bytes) -> None:
        self._hevc = codec == "hevc"
        self._extradata = extradata
        length_at = 21 if self._hevc else 4
        has_lengths = len(extradata) > length_at and _START_CODE not in extradata[:4]
        self._length_bytes = (extradata[length_at] & 3) + 1 if has_lengths else 0
        self._parameter_types = {32, 33, 34} if self._hevc else {7, 8}
        self._parameters_changed = False
        self._top_layer = 0
        self._unreferenced_in: list[int] = []
        # Whether each packet can start a decoder that has seen only the extradata.
        self.starts: list[bool] = []
        # Whether each packet holds one picture, and no picture is of a kind that decoders withhold.
        self.regular = True
        # Whether a picture may be shown before one that is decoded earlier.
        self.may_reorder = False
        self._after_intra = False
        self.options: dict[str, str] = {}

    def add(self, packet: bytes) -> None:
        if not self.starts and not self._hevc and (build := re.search(rb"x264 - core (\d{1,4})", packet)):
            # The decoder makes up for faults of old encoders, which name themselves in the first packet only.
            self.options["x264_build"] = build[1].decode()
        pictures, parameters, recovery, starts, unreferenced_in = 0, set(), False, True, 0
        for unit in self._units(packet):
            kind = unit[0] >> 1 & 63 if self._hevc else unit[0] & 31
            if kind in self._parameter_types:
                parameters.add(kind)
                self._parameters_changed |= unit.rstrip(b"\0") not in self._extradata
            elif self._hevc and kind < 32 and len(unit) > 2:
                layer = (unit[1] & 7) - 1
                self._top_layer = max(self._top_layer, layer)
                pictures += unit[2] >> 7
                if unit[2] >> 7:  # a lone trailing picture (types 0 to 5) is shown between the key frames around it
                    self.may_reorder |= kind < 16 and (kind > 5 or not self._after_intra)
                    self._after_intra = kind >= 16
                starts &= 16 <= kind <= 21
                unreferenced_in = layer if kind < 16 and kind % 2 == 0 else _NEVER
                self.regular &= not 16 <= kind <= 18  # a broken link withholds the pictures that lead it
            elif self._hevc:
                self.regular &= kind not in (36, 37)  # as does the end of a sequence
            elif kind in (1, 5) and len(unit) > 1:
                if unit[1] >> 7:  # the slice starts at macroblock 0; its type follows, in which 2 and 7 mean intra
                    pictures += 1
                    starts &= kind == 5 or (recovery and (unit[1] >> 4 == 0b1011 or unit[1] == 0b10001000))
                    self.may_reorder |= unit[1] >> 4 == 0b1010 or unit[1] >> 2 == 0b100111  # 1 and 6 mean B
                if unit[0] >> 5:
                    unreferenced_in = _NEVER
            elif kind == 6:
                recovery |= unit[1:2] == b"\6"
        self.regular &= pictures == 1
        self.starts.append(starts and (not self._parameters_changed or parameters == self._parameter_types))
        self._unreferenced_in.append(_NEVER if parameters else unreferenced_in)

    def unreferenced(self) -> NDArray[np.bool_]:
        """The packets that no other depends on. In HEVC, a higher temporal layer may refer to any lower picture."""
        return np.equal(self._unreferenced_in, self._top_layer)

    def _units(self, packet: bytes) -> Iterable[bytes]:
        if not self._length_bytes:
            return filter(None, packet.split(_START_CODE)[1:])
        units, end = [], 0
        while (start := end + self._length_bytes) < len(packet):
            end = start + int.from_bytes(packet[end:start])
            if end == start or end > len(packet):
                self.regular = False
                break
            units.append(packet[start:end])
        return units

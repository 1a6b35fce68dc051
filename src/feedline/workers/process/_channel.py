"""Messages and file descriptors over a Unix socket."""

import array
import contextlib
import errno
import os
import socket
import struct
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

_HEADER = struct.Struct("=BBqQ")  # kind, count of descriptors, number, length of the body
_READ = 1 << 18
_ROOM_FOR_FDS = socket.CMSG_SPACE(64 * array.array("i").itemsize)
_QUIETLY = getattr(socket, "MSG_NOSIGNAL", 0)  # a trainer may have set SIGPIPE back to its deadly default
_PRIVATELY = getattr(socket, "MSG_CMSG_CLOEXEC", 0)
_CUT_SHORT = int(socket.MSG_CTRUNC)


class Message(NamedTuple):
    kind: int
    number: int
    body: bytes | bytearray
    fds: list[int]  # the receiver's to close


class Channel:
    """One end. If the socket does not block, `send` keeps what does not fit, and `flush` goes on with it."""

    def __init__(self, connection: socket.socket, *, blocking: bool) -> None:
        connection.setblocking(blocking)
        self.socket = connection
        self.ended = False  # the other end has closed
        self.unsent: deque[tuple[memoryview, Sequence[int]]] = deque()
        self._scratch = memoryview(bytearray(_READ))
        self._bytes = bytearray()
        self._fds: deque[int] = deque()

    def send(self, kind: int, number: int = 0, body: bytes = b"", fds: Sequence[int] = ()) -> None:
        """Takes over `fds`, and closes them once they are sent."""
        self.unsent.append((memoryview(_HEADER.pack(kind, len(fds), number, len(body)) + body), fds))
        self.flush()

    def flush(self) -> None:
        while self.unsent:
            data, fds = self.unsent[0]
            rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", fds))] if fds else []
            try:
                sent = self.socket.sendmsg([data], rights, _QUIETLY)
            except BlockingIOError:
                return
            except ConnectionError:  # the reading side finds out, and deals with it
                sent = len(data)
            if sent < len(data):
                self.unsent[0] = (data[sent:], ())
            else:
                self.unsent.popleft()
            for fd in fds:
                os.close(fd)

    def receive(self) -> list[Message] | None:
        """Reads once, and returns the messages that are now whole; `None` if there was nothing to read."""
        try:
            count, rights, flags, _ = self.socket.recvmsg_into([self._scratch], _ROOM_FOR_FDS, _PRIVATELY)
        except BlockingIOError:
            return None
        except ConnectionError:
            count, rights, flags = 0, [], 0
        for _, _, fds_data in rights:
            self._fds.extend(array.array("i", fds_data))
        if flags & _CUT_SHORT:
            raise OSError(errno.EMFILE, "too many open files to receive shared memory; raise `ulimit -n`")
        if not count:
            self.ended = True
            return None
        pending = self._bytes
        pending += self._scratch[:count]
        messages = []
        while len(pending) >= _HEADER.size:
            kind, fd_count, number, length = _HEADER.unpack_from(pending)
            end = _HEADER.size + length
            if len(pending) < end:
                break
            fds = [self._fds.popleft() for _ in range(fd_count)] if fd_count else []
            messages.append(Message(kind, number, pending[_HEADER.size : end], fds))
            del pending[:end]
        return messages

    def hang_up(self) -> None:
        """Ends the other side's input, even if a forked child holds a copy of this socket."""
        with contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_WR)

    def close(self) -> None:
        self.socket.close()
        while self.unsent:
            self._fds.extend(self.unsent.pop()[1])
        while self._fds:
            os.close(self._fds.pop())

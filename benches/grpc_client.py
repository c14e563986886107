"""A gRPC client that only moves bytes, so that the server's time is what is measured.

Python's own copies each message several times. h2load writes 16 KiB and reads 8 KiB at a time,
which takes it longer than either server needs.
"""

import socket
import struct

DATA, HEADERS, RESET, SETTINGS, PING, GOAWAY, WINDOW_UPDATE = 0, 1, 3, 4, 6, 7, 8
END_STREAM = ACK = 1
END_HEADERS = 4
INITIAL_WINDOW, MAX_FRAME = 4, 5
FIRST_WINDOW, LARGEST_WINDOW = 65535, (1 << 31) - 1


def head(kind: int, flags: int, stream: int, size: int) -> bytes:
    return struct.pack(">IBI", size << 8 | kind, flags, stream)


def frame(kind: int, flags: int, stream: int, payload: bytes) -> bytes:
    return head(kind, flags, stream, len(payload)) + payload


class Client:
    """One call at a time, on one connection."""

    def __init__(self, port: int, method: str, largest_response: int) -> None:
        self.socket = socket.create_connection(("127.0.0.1", port))
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        headers = {":method": "POST", ":scheme": "http", ":path": method, ":authority": "localhost"}
        headers |= {"content-type": "application/grpc", "te": "trailers"}
        self.headers = b"".join(
            bytes([0, len(name), *name.encode(), len(value), *value.encode()])
            for name, value in headers.items()
        )
        self.response = memoryview(bytearray(largest_response))
        self.settings = {INITIAL_WINDOW: FIRST_WINDOW, MAX_FRAME: 16384}
        self.stream, self.received, self.has_ended = -1, 0, False
        self.connection_window, self.stream_credit = FIRST_WINDOW, 0
        # The size of frame is that of gRPC's own C library.
        ours = struct.pack(">HIHI", INITIAL_WINDOW, LARGEST_WINDOW, MAX_FRAME, 4 << 20)
        more = frame(WINDOW_UPDATE, 0, 0, struct.pack(">I", LARGEST_WINDOW - FIRST_WINDOW))
        self.socket.sendall(
            b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + frame(SETTINGS, 0, 0, ours) + more
        )

    def call(self, body: memoryview) -> memoryview:
        """Both bodies have gRPC's prefix. That of an error is empty."""
        pieces: list[bytes | memoryview] = []
        if self.received:
            pieces.append(frame(WINDOW_UPDATE, 0, 0, struct.pack(">I", self.received)))
        self.stream, self.received, self.has_ended = self.stream + 2, 0, False
        pieces.append(frame(HEADERS, END_HEADERS, self.stream, self.headers))
        self.stream_credit = 0
        while not self.has_ended:
            while body and (size := min(len(body), self.room(), self.settings[MAX_FRAME])) > 0:
                flags = END_STREAM * (size == len(body))
                pieces += head(DATA, flags, self.stream, size), body[:size]
                body = body[size:]
                self.connection_window -= size
                self.stream_credit -= size
            if pieces:
                assert self.socket.sendmsg(pieces) == sum(map(len, pieces))
                pieces.clear()
            self.read_frame()
        return self.response[: self.received]

    def room(self) -> int:
        return min(self.connection_window, self.settings[INITIAL_WINDOW] + self.stream_credit)

    def read_frame(self) -> None:
        word, flags, stream = struct.unpack(">IBI", self.socket.recv(9, socket.MSG_WAITALL))
        size, kind = divmod(word, 256)
        if kind == DATA and size:
            room = self.response[self.received :]
            self.received += self.socket.recv_into(room, size, socket.MSG_WAITALL)
            return
        payload = self.socket.recv(size, socket.MSG_WAITALL) if size else b""
        if kind == HEADERS:
            self.has_ended = bool(flags & END_STREAM)
        elif kind == WINDOW_UPDATE:
            self.connection_window += int.from_bytes(payload) * (stream == 0)
            self.stream_credit += int.from_bytes(payload) * (stream == self.stream)
        elif kind == SETTINGS and not flags & ACK:
            self.settings.update(struct.iter_unpack(">HI", payload))
            self.socket.sendall(frame(SETTINGS, ACK, 0, b""))
        elif kind == PING and not flags & ACK:
            self.socket.sendall(frame(PING, ACK, 0, payload))
        elif kind == GOAWAY or (kind == RESET and stream == self.stream):
            raise ConnectionError(f"the server sent a frame of type {kind}: {payload!r}")

"""A slow line between two ports on loopback, for the benchmarks and the tests of the link."""

import queue
import socket
import threading
import time
from contextlib import suppress

PIECE_BYTES = 16384


class Line:
    """Relays connections from its own `port` to `target`, with a `delay` each way and a `rate` in bytes/s.

    `up` counts the bytes towards the target, `down` those from it, and `dialled` the connections.
    A `preamble` gets each new connection first, as a proxy would, and returns whether to relay it.
    """

    def __init__(self, target, delay=0.0, rate=float("inf"), preamble=lambda caller: True):
        self._target, self._delay, self._rate, self._preamble = target, delay, rate, preamble
        self._listener, self._sockets = socket.create_server(("127.0.0.1", 0)), []
        self._listener.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4 * PIECE_BYTES)
        self.port, self.up, self.down, self.dialled = self._listener.getsockname()[1], 0, 0, 0
        _start(self._accept_all)

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self._sockets.append(self._listener)
        self.cut()

    def cut(self):
        """End every open connection. New ones are still taken."""
        sockets, self._sockets = self._sockets, []
        for open_socket in sockets:
            with suppress(OSError):
                open_socket.shutdown(socket.SHUT_RDWR)
            open_socket.close()

    def _accept_all(self):
        while True:
            caller, _ = self._listener.accept()
            self.dialled += 1
            _start(self._relay, caller)

    def _relay(self, caller):
        with caller:
            if not self._preamble(caller):
                return
            with socket.create_connection(("127.0.0.1", self._target)) as called:
                self._sockets += [caller, called]
                for end in (caller, called):
                    end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                _start(self._carry, caller, called, "up")
                self._carry(called, caller, "down")

    def _carry(self, source, sink, direction):
        """Read at the line's rate, and deliver each piece when its delay has passed."""
        on_the_way, free_at = queue.SimpleQueue(), 0.0
        delivering = _start(_deliver, on_the_way, sink)
        with suppress(OSError):
            while piece := source.recv(PIECE_BYTES):
                setattr(self, direction, getattr(self, direction) + len(piece))
                free_at = max(free_at, time.monotonic()) + len(piece) / self._rate
                on_the_way.put((free_at + self._delay, piece))
                _sleep_until(free_at - 0.02)  # Reading a little ahead keeps the rate when a sleep runs over.
        on_the_way.put(None)
        delivering.join()


def _deliver(on_the_way, sink):
    for due, piece in iter(on_the_way.get, None):
        _sleep_until(due)
        sink.sendall(piece)
    sink.shutdown(socket.SHUT_RDWR)


def _sleep_until(moment):
    time.sleep(max(0.0, moment - time.monotonic()))


def _start(work, *arguments):
    """Run work in a thread, which ends quietly when its socket is closed."""

    def run():
        with suppress(OSError):
            work(*arguments)

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    return thread

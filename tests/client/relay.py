"""An HTTP relay in front of the real server: it records requests, and misbehaves on demand."""

import contextlib
import http.client
import http.server
import threading
from dataclasses import dataclass, field
from urllib.parse import urlsplit


@dataclass(frozen=True)
class Seen:
    method: str
    target: str
    headers: http.client.HTTPMessage
    nbytes: int
    client_port: int


@dataclass(frozen=True)
class Fault:
    """What befalls the next request whose target contains `on`."""

    on: str
    answer: tuple[int, dict, bytes] | None = None  # the relay replies itself, before it reads the body
    cut_after: int | None = None  # the server does the work, but only this much of the body comes back
    drain: bool = True  # after its answer, the relay reads the body instead of hanging up on it
    lose_reply: bool = False
    stall: bool = False
    headers: dict = field(default_factory=dict)  # replace those of the request


class Relay(http.server.ThreadingHTTPServer):
    def __init__(self, upstream):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.upstream = urlsplit(upstream).netloc
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.seen, self.faults = [], []
        self.closing = threading.Event()

    def handle_error(self, request, client_address):
        """Clients hang up on purpose here."""

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.closing.set()
        self.shutdown()
        self.server_close()


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def relay(self):
        relay, nbytes = self.server, int(self.headers.get("Content-Length", 0))
        relay.seen.append(Seen(self.command, self.path, self.headers, nbytes, self.client_address[1]))
        fault = next((fault for fault in relay.faults if fault.on in self.path), None)
        if fault:
            relay.faults.remove(fault)
        fault = fault or Fault("")
        self.close_connection = True
        if fault.answer:
            status, headers, body = fault.answer
            self._head(status, {"Content-Length": len(body), "Connection": "close", **headers})
            self.wfile.write(body)
            self.rfile.read(nbytes if fault.drain else 0)
        elif not fault.stall:
            self._forward(self.rfile.read(nbytes), fault)
        if fault.stall:
            relay.closing.wait()

    do_GET = do_POST = do_PUT = do_DELETE = relay

    def _forward(self, body, fault):
        headers = {**self.headers, "Host": self.server.upstream, **fault.headers}
        target = urlsplit(self.path)._replace(scheme="", netloc="").geturl()
        with contextlib.closing(http.client.HTTPConnection(self.server.upstream)) as upstream:
            upstream.request(self.command, target, body, headers)
            reply = upstream.getresponse()
            if fault.lose_reply:
                return
            has_length = reply.length is not None
            kept = {name: value for name, value in reply.getheaders() if name.lower() != "transfer-encoding"}
            self._head(reply.status, kept if has_length else {**kept, "Connection": "close"})
            if fault.cut_after is not None:
                self.wfile.write(reply.read(fault.cut_after))
                return
            while piece := reply.read1(1 << 20):
                self.wfile.write(piece)
            self.close_connection = not has_length

    def _head(self, status, headers):
        self.send_response_only(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()

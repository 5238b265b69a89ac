"""A JSON server on loopback, for the clients' tests."""

import inspect
import json
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple


class Request(NamedTuple):
    path: str
    headers: dict
    body: dict


@contextmanager
def serving(respond):
    """Yields the URL and the requests so far. `respond(body)` gives a status code, bytes or JSON.

    A tuple is a status code, headers and bytes. A generator's bytes are all that is sent.
    """
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            requests.append(Request(self.path, dict(self.headers), body))
            reply = respond(body)
            with suppress(ConnectionError):  # a client that timed out has gone
                if inspect.isgenerator(reply):
                    self.wfile.writelines(reply)
                    return
                if not isinstance(reply, tuple):
                    content = reply if isinstance(reply, bytes) else json.dumps(reply).encode()
                    reply = reply if isinstance(reply, int) else 200, {}, content
                self.send_response(reply[0])
                for header in reply[1].items():
                    self.send_header(*header)
                self.end_headers()
                self.wfile.write(reply[2])

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", requests
        finally:
            server.shutdown()

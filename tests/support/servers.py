"""Small servers on loopback that stand for remote ones."""

import contextlib
import http.server
import json
import threading


@contextlib.contextmanager
def serving(answer=lambda method, path, body: {}):
    """Yields its address and the requests that were not reads.

    `answer` gives what to send as JSON, or else a status, headers and bytes.
    """
    writes = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def respond(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            if self.command not in ("GET", "HEAD"):
                writes.append(f"{self.command} {self.path}")
            said = answer(self.command, self.path, body)
            status, headers, content = said if isinstance(said, tuple) else (200, {}, json.dumps(said).encode())
            self.send_response(status)
            for name, value in {"Content-Length": len(content), **headers}.items():
                self.send_header(name, str(value))
            self.end_headers()
            self.wfile.write(b"" if self.command == "HEAD" else content)

        do_GET = do_HEAD = do_POST = do_PUT = do_PATCH = do_DELETE = respond

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", writes
        finally:
            server.shutdown()

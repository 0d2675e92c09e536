"""An OpenAI-compatible chat server on this machine, whose answers come from a function."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@contextmanager
def serving(answer):
    """`answer` gets a request's text, and gives the reply's, or None for a status of 400."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            server.seen.append((self.path, self.headers["Authorization"], body))
            text = answer(body["messages"][0]["content"])
            self.send_response(400 if text is None else 200)
            self.end_headers()
            self.wfile.write(json.dumps({"choices": [{"message": {"content": text}}]}).encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.seen, server.setting = (
            [],
            f"writer={{url: 'http://127.0.0.1:{server.server_port}/v1', model: m}}",
        )
        threading.Thread(target=server.serve_forever, args=(0.005,)).start()
        try:
            yield server
        finally:
            server.shutdown()

"""A server of pictures, on loopback."""

import contextlib
import io
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.paths.append(self.path)
        try:
            for piece in self.server.responses[self.path]:
                self.wfile.write(piece)
                time.sleep(0.005)
        except OSError:  # the client has given up
            self.server.abandoned.append(self.path)


class Host(ThreadingHTTPServer):
    request_queue_size = 64

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.paths, self.abandoned, self.responses = [], [], {}

    def answer(self, pieces):
        """The URL of a response with these bytes, from its status line on."""
        path = f"/{len(self.responses)}"
        self.responses[path] = pieces
        return f"http://127.0.0.1:{self.server_port}{path}"

    def serve(self, image):
        file = io.BytesIO()
        image.save(file, "png")
        return self.answer([b"HTTP/1.0 200 OK\r\n\r\n" + file.getvalue()])

    def redirect(self, url):
        return self.answer([f"HTTP/1.0 302 Found\r\nLocation: {url}\r\n\r\n".encode()])


@contextlib.contextmanager
def hosting():
    with Host() as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield server
        finally:
            server.shutdown()

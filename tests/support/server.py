"""A loopback HTTP server that can simulate failures."""

import threading
import zlib
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class FileHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        server, range_header = self.server, self.headers.get("Range")
        server.requests.append((self.path.lstrip("/"), range_header))
        content = server.files.get(self.path.lstrip("/"), 404)
        if isinstance(content, int):
            return self.send_error(content)
        if isinstance(content, str):
            self.send_response(302)
            self.send_header("Location", content)
            return self.end_headers()
        start = 0
        if range_header and server.supports_ranges:
            start = int(range_header.removeprefix("bytes=").rstrip("-"))
        if start and start >= len(content):
            return self.send_error(416)
        self.send_response(206 if start else 200)
        if start:
            self.send_header("Content-Range", f"bytes {start}-{len(content) - 1}/{len(content)}")
        if server.sends_content_length:
            self.send_header("Content-Length", len(content) - start)
        self.send_header("ETag", f'"{zlib.crc32(content)}"')
        self.end_headers()
        self.wfile.write(content[start : server.stop_offset][: server.max_response_bytes])
        return None

    def log_message(self, *arguments):
        pass


@contextmanager
def serve_files(files, tls_context=None):
    """Serve {path: bytes, an error status, or a URL to redirect to}.

    Set the server's `stop_offset` or `max_response_bytes` to truncate responses.
    """
    with ThreadingHTTPServer(("127.0.0.1", 0), FileHandler) as server:
        if tls_context:
            server.socket = tls_context.wrap_socket(server.socket, server_side=True)
        server.url = f"{'https' if tls_context else 'http'}://127.0.0.1:{server.server_port}"
        server.files, server.requests = files, []
        server.supports_ranges = server.sends_content_length = True
        server.stop_offset = server.max_response_bytes = None
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()

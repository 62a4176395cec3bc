"""A loopback server with the part of the Hugging Face Hub's API that a download and a push use."""

import base64
import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

COMMIT = "a" * 40
PATH_PATTERN = re.compile(
    r"(?:/api/models)?/(?P<repository>[^/]+/[^/]+)(?:/(?P<action>\w+)/[^/]+/?(?P<file>.*))?"
)


class HubHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        match = PATH_PATTERN.fullmatch(unquote(urlsplit(self.path).path))
        repository = self.server.repositories.get(match["repository"]) if match else None
        if not repository:
            return self.send_content({"error": "Repository not found"}, 404, {"X-Error-Code": "RepoNotFound"})
        files = repository["files"]
        if match["action"] == "resolve":
            self.server.fetched_files.add(match["file"])
            content = files[match["file"]]
            return self.send_content(
                content, headers={"ETag": f'"{compute_sha1(content)}"', "X-Repo-Commit": COMMIT}
            )
        if match["action"] == "tree":
            entries = [
                {"type": "file", "path": name, "size": len(content), "oid": compute_sha1(content)}
                for name, content in files.items()
            ]
            return self.send_content(entries)
        siblings = [{"rfilename": name} for name in files]
        return self.send_content(
            {"id": match["repository"], "sha": COMMIT, "private": repository["private"], "siblings": siblings}
        )

    def do_HEAD(self):
        self.do_GET()

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        repositories = self.server.repositories
        if self.headers["Authorization"] != "Bearer hf_test":
            return self.send_content({"error": "Invalid credentials"}, 401)
        if self.path == "/api/repos/create":
            request = json.loads(body)
            name = f"{request['organization']}/{request['name']}"
            status = 409 if name in repositories else 200
            is_private = request.get("private") or request.get("visibility") == "private"
            repositories.setdefault(name, {"private": is_private, "files": {}})
            return self.send_content({"url": f"{self.server.url}/{name}"}, status)
        if "/preupload/" in self.path:
            modes = [
                {"path": file["path"], "uploadMode": "regular", "shouldIgnore": False}
                for file in json.loads(body)["files"]
            ]
            return self.send_content({"files": modes})
        if match := re.match(r"/api/models/(.+)/commit/", self.path):
            if repositories[match[1]].get("rejects_commits"):
                return self.send_content({"error": "Storage quota exceeded"}, 403)
            for line in map(json.loads, body.splitlines()):
                if line["key"] == "file":
                    repositories[match[1]]["files"][line["value"]["path"]] = base64.b64decode(
                        line["value"]["content"]
                    )
                elif line["key"] == "deletedFile":
                    del repositories[match[1]]["files"][line["value"]["path"]]
            return self.send_content(
                {"commitUrl": f"{self.server.url}/{match[1]}/commit/{COMMIT}", "commitOid": COMMIT}
            )
        return self.send_content({})

    def do_PUT(self):
        settings = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        repository = self.server.repositories[re.fullmatch(r"/api/models/(.+)/settings", self.path)[1]]
        repository["private"] = settings.get("private") or settings.get("visibility") == "private"
        self.send_content({})

    def send_content(self, content, status=200, headers=()):
        body = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for header in {
            "Content-Length": len(body),
            "Content-Type": "application/json",
            **dict(headers),
        }.items():
            self.send_header(*header)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass


def compute_sha1(content):
    return hashlib.sha1(content).hexdigest()


@contextmanager
def serve_hub(hf_home):
    """Yield a running server. `server.env` points a new process's Hub client at this server only."""
    with ThreadingHTTPServer(("127.0.0.1", 0), HubHandler) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.repositories = {}
        server.fetched_files = set()
        server.env = {
            "HF_ENDPOINT": server.url,
            "HF_HOME": str(hf_home),
            "HF_HUB_CACHE": str(hf_home / "hub"),
            "HF_HUB_OFFLINE": "0",
            "HF_TOKEN": "hf_test",
            "HF_HUB_DISABLE_TELEMETRY": "1",
        }
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()

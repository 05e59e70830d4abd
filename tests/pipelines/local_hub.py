"""A server on loopback that answers as the Hub does, and misbehaves on request."""

import hashlib
import json
import socket
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit


def closed_endpoint():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        return f"http://127.0.0.1:{unused.getsockname()[1]}"


class LocalHub(ThreadingHTTPServer):
    daemon_threads = True

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.endpoint = f"http://127.0.0.1:{self.server_port}"
        self.branches = {}  # model -> commit of main
        self.commits = {}  # commit -> name -> content
        self.gated, self.private = set(), set()
        # Statuses, or "hang", for the next requests about a model and for the next downloads.
        self.mishaps = {"api": [], "GET": []}
        self.limited_until, self.turned_away = 0, 0
        self.downloaded = []
        # Statuses, or "drop", with which Xet's storage answers. While any is left, weights are said to be kept there.
        self.xet_mishaps = []
        self.closing = threading.Event()
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def push(self, model, files):
        commit = hashlib.sha1(repr((model, sorted(files.items()))).encode()).hexdigest()
        self.branches[model], self.commits[commit] = commit, files
        return commit

    def close(self):
        self.closing.set()
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, parts = self.server, urlsplit(self.path).path.strip("/").split("/")
        if parts[0] == "xet-token":
            grant = {"X-Xet-Access-Token": "granted", "X-Xet-Token-Expiration": str(int(time.time()) + 3600)}
            return self.answer(200, {"X-Xet-Cas-Url": hub.endpoint, **grant})
        if "reconstructions" in parts:
            mishap = hub.xet_mishaps.pop(0)
            return self.connection.close() if mishap == "drop" else self.answer(mishap, {})
        is_api = parts[:2] == ["api", "models"]
        parts = parts[2:] if is_api else parts
        model, revision, name = "/".join(parts[:2]), (parts[3:] or ["main"])[0], "/".join(parts[4:])
        commit = hub.branches.get(model) if revision == "main" else revision

        if mishaps := hub.mishaps.get("api" if is_api else self.command):
            mishap = mishaps.pop(0)
            return hub.closing.wait() if mishap == "hang" else self.answer(mishap, {"Retry-After": "0"})
        if is_api and (wait := hub.limited_until - time.monotonic()) > 0:
            hub.turned_away += 1
            return self.answer(429, {"RateLimit": f'"api";r=0;t={int(wait)}'})
        if model in hub.private:
            return self.answer(401, {"X-Error-Message": f"refused {self.headers.get('Authorization')}"})
        if model not in hub.branches:
            return self.answer(404, {"X-Error-Code": "RepoNotFound"})
        if commit not in hub.commits:
            return self.answer(404, {"X-Error-Code": "RevisionNotFound"})
        files = hub.commits[commit]
        if is_api:
            siblings = [{"rfilename": name, "size": len(content)} for name, content in files.items()]
            return self.answer(200, {}, json.dumps({"id": model, "sha": commit, "siblings": siblings}).encode())
        if model in hub.gated:
            return self.answer(403, {"X-Error-Code": "GatedRepo"})
        if name not in files:
            return self.answer(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        if self.command == "GET":
            hub.downloaded.append(name)
        etag = hashlib.sha256(name.encode() + files[name]).hexdigest()
        headers = {"X-Repo-Commit": commit, "ETag": f'"{etag}"'}
        if hub.xet_mishaps and name.endswith(".safetensors"):
            headers |= {"X-Xet-Hash": etag, "X-Xet-Refresh-Route": f"{hub.endpoint}/xet-token"}
        self.answer(200, headers, files[name])

    do_HEAD = do_GET

    def answer(self, status, headers, body=b""):
        self.send_response(status)
        for name, value in {**headers, "Content-Length": str(len(body))}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass

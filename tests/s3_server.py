"""A real S3 server on loopback, and a proxy before it that can misbehave."""

import http.client
import json
import os
import socket
import subprocess
import threading
from contextlib import ExitStack, contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pyarrow.fs

from tests.waiting import eventually

BUCKET, KEY, SECRET, REGION = "telemetry", "test-key-4711", "test-secret-0815", "test-region-1"


def point_at(monkeypatch, endpoint):
    """Replaces whatever the machine says of AWS, so that nothing can reach beyond loopback."""
    for name in list(os.environ):
        if name.startswith("AWS_") or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_ENDPOINT_URL", endpoint)
    monkeypatch.setenv("AWS_REGION", REGION)
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", KEY)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", SECRET)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("AWS_CONFIG_FILE", os.devnull)
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", os.devnull)


@contextmanager
def seaweedfs(folder):
    """Gives the endpoint."""
    names = [f"{part}.port{kind}" for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")]
    with ExitStack() as held:
        ports = {name: held.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for name in names}
    user = {"name": "test", "credentials": [{"accessKey": KEY, "secretKey": SECRET}], "actions": ["Admin"]}
    (folder / "users.json").write_text(json.dumps({"identities": [user]}))
    command = [
        *("weed", "server", "-dir=.", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false"),
        *("-s3", "-s3.config=users.json", "-s3.port.iceberg=0", "-filer.localSocket=filer", "-s3.localSocket=s3"),
        *("-master.volumeSizeLimitMB=256", "-volume.max=20"),
        *(f"-{name}={port}" for name, port in ports.items()),
    ]
    endpoint = f"http://127.0.0.1:{ports['s3.port']}"
    # A new server takes 15 s to make more than one volume, and writes wait for that.
    options = {"cwd": folder, "env": {"PATH": os.environ["PATH"], "WEED_MASTER_VOLUME_GROWTH_COPY_1": "1"}}
    with (folder / "log").open("w") as log, subprocess.Popen(command, stdout=log, stderr=log, **options) as server:

        def has_bucket():
            assert server.poll() is None, (folder / "log").read_text()[-2000:]
            with suppress(OSError):
                socket.create_connection(("127.0.0.1", ports["s3.port"])).close()
                s3 = pyarrow.fs.S3FileSystem(
                    access_key=KEY,
                    secret_key=SECRET,
                    region=REGION,
                    endpoint_override=endpoint,
                    allow_bucket_creation=True,
                )
                s3.create_dir(BUCKET)
                with s3.open_output_stream(f"{BUCKET}/ready") as stream:
                    return stream.write(b"yes")

        try:
            eventually(has_bucket)
            yield endpoint
        finally:
            server.kill()
            for port in ports.values():  # it makes these whatever it is told
                for left in Path("/tmp").glob(f"seaweedfs-*-grpc-{port}.sock"):
                    left.unlink()


@contextmanager
def proxy(endpoint, meddle):
    """Gives its own endpoint. `meddle(method, path, forward)` returns (status, headers, body), as `forward()` does."""

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"
        disable_nagle_algorithm = True

        def answer(self):
            content = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            if self.headers.get("Transfer-Encoding") == "chunked":
                while size := int(line := self.rfile.readline(), 16):
                    content += line + self.rfile.read(size + 2)
                content += line + self.rfile.readline()

            def forward():
                upstream = http.client.HTTPConnection(endpoint.removeprefix("http://"), timeout=30)
                upstream.request(self.command, self.path, content, dict(self.headers))
                with upstream.getresponse() as response:
                    return response.status, dict(response.headers), response.read()

            status, headers, body = meddle(self.command, self.path, forward)
            self.send_response_only(status)
            length = {} if self.command == "HEAD" else {"Content-Length": len(body)}
            for name, value in (headers | length).items():
                if name != "Transfer-Encoding":
                    self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body)

        do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = answer  # noqa: N815

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()

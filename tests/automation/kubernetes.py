"""A real Kubernetes API server on loopback, with its etcd and nothing else."""

import json
import os
import ssl
import subprocess
import urllib.request
from contextlib import contextmanager, suppress

from fabricscope.ingest.kafka.broker.tether import tethered
from tests.environment import free_port, require
from tests.waiting import eventually


class Cluster:
    def __init__(self, folder):
        self.folder, self.port = folder, free_port()
        self.url = f"https://127.0.0.1:{self.port}"

    def access(self, user):
        """The settings that let this user in."""
        return {"url": self.url, "ca_file": self.folder / "server.crt", "bearer_token": {"file": self.folder / user}}

    def call(self, path, body=None, method=None):
        """As the administrator."""
        headers = {
            "Authorization": f"Bearer {(self.folder / 'admin').read_text()}",
            "Content-Type": "application/merge-patch+json" if method == "PATCH" else "application/json",
        }
        request = urllib.request.Request(self.url + path, body and json.dumps(body).encode(), headers, method=method)
        trusted = ssl.create_default_context(cafile=self.folder / "server.crt")
        with urllib.request.urlopen(request, context=trusted, timeout=30) as reply:
            return reply.read()

    def is_ready(self):
        with suppress(OSError):
            return self.call("/readyz")
        return False


@contextmanager
def kubernetes(folder):
    """It knows the users `admin` and `fabricscope`, who may do nothing yet."""
    require("etcd", "kube-apiserver", "openssl")
    folder.mkdir()
    cluster, key = Cluster(folder), folder / "server.key"
    names = ["-subj", "/CN=loopback", "-addext", "subjectAltName=IP:127.0.0.1"]
    files = ["-keyout", key, "-out", folder / "server.crt"]
    subprocess.run(
        ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", *names, *files], check=True, capture_output=True
    )
    with (folder / "users.csv").open("w") as users:
        for user, group in (("admin", "system:masters"), ("fabricscope", "services")):
            (folder / user).write_text(token := os.urandom(16).hex())
            users.write(f"{token},{user},{user},{group}\n")
    client, peer = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
    etcd = [
        f"--data-dir={folder}/etcd",
        f"--listen-client-urls={client}",
        f"--advertise-client-urls={client}",
        f"--listen-peer-urls={peer}",
        f"--initial-advertise-peer-urls={peer}",
        f"--initial-cluster=default={peer}",
    ]
    server = [
        f"--etcd-servers={client}",
        "--bind-address=127.0.0.1",
        "--advertise-address=127.0.0.1",
        "--endpoint-reconciler-type=none",
        f"--secure-port={cluster.port}",
        f"--tls-cert-file={folder}/server.crt",
        f"--tls-private-key-file={key}",
        f"--token-auth-file={folder}/users.csv",
        "--authorization-mode=RBAC",
        f"--service-account-issuer={cluster.url}",
        f"--service-account-key-file={key}",
        f"--service-account-signing-key-file={key}",
        "--service-cluster-ip-range=10.0.0.0/24",
    ]
    with tethered(["etcd", *etcd], folder / "etcd.log"), tethered(["kube-apiserver", *server], folder / "server.log"):
        eventually(cluster.is_ready, within_s=180)
        yield cluster

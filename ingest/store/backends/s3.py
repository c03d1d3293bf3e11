"""A store's location in a bucket of S3, or of a server that speaks its protocol.

Arrow reads and writes the data files. Commits and small documents go through obstore, which has a conditional put, and
reads a document in a single request, so never half of a replaced one.
"""

import os
import re
import uuid
from collections.abc import Iterable
from contextlib import suppress
from datetime import timedelta
from functools import cached_property

import pyarrow.fs
from obstore.exceptions import AlreadyExistsError, BaseError, NotSupportedError
from obstore.store import S3Store

from fabricscope.ingest.store.backends.location import Location, one_line
from fabricscope.ingest.store.backends.s3_access import find_access
from fabricscope.model.errors import FabricscopeError, InputError, UnavailableError

_RETRIES = 3
_CONNECT_S = 3
_ANSWER_S = 15
_RETRYING_S = 20
_BUCKET = re.compile(r"[a-z0-9][a-z0-9.-]{1,61}[a-z0-9]")
_SEGMENT = re.compile(r"(?!\.+$)[\w.=+-]+", re.ASCII)
# What the three clients' messages say, and what a user should hear. The first that matches counts.
_CAUSES = {
    "NoSuchBucket|NO_SUCH_BUCKET": "there is no such bucket; create it first",
    "ExpiredToken|TokenRefreshRequired": "the S3 credentials have expired",
    "RequestTimeTooSkewed": "S3 refused the request, as this machine's clock is wrong",
    "PermanentRedirect|AuthorizationHeaderMalformed|redirect without": "wrong region for this bucket; set AWS_REGION",
    "InvalidAccessKeyId|SignatureDoesNotMatch|AccessDenied|ACCESS_DENIED|INVALID_ACCESS|SIGNATURE_DOES|403 Forbidden": (
        "S3 refused access; check {source}, and the bucket's policy"
    ),
    "[Cc]ertificate": "the S3 endpoint's certificate is not trusted; name its authority's file in SSL_CERT_FILE",
    "error sending request|NETWORK_CONNECTION|timed out": "the S3 endpoint does not answer; check AWS_ENDPOINT_URL",
}


class Bucket(Location):
    failures = (*Location.failures, BaseError)

    def __init__(self, bucket_and_prefix: str) -> None:
        self._root = bucket_and_prefix.rstrip("/")
        bucket, *segments = self._root.split("/")
        # Not quoted back, as it may be KEY:SECRET@BUCKET.
        if not _BUCKET.fullmatch(bucket) or not all(map(_SEGMENT.fullmatch, segments)):
            raise InputError(
                "a store on S3 is s3://BUCKET/PREFIX, with no credentials in it. A bucket's name has 3 to 63 of "
                "a-z, 0-9, '.' and '-'; a prefix may also have capitals, '_', '=', '+' and single slashes"
            )
        self.uri = f"s3://{self._root}"
        self._access = access = find_access()
        known = {
            "access_key_id": access.key,
            "secret_access_key": access.secret,
            "session_token": access.token,
            "region": access.region,
            "endpoint": access.endpoint,
        }
        config = {name: value for name, value in known.items() if value} | {"conditional_put": "etag"}
        self.delta_options = {f"aws_{name}".replace("endpoint", "endpoint_url"): one for name, one in config.items()}
        self.delta_options |= {
            "allow_http": "true",
            "max_retries": str(_RETRIES),
            "retry_timeout": f"{2 * _RETRYING_S}s",
            "connect_timeout": f"{_CONNECT_S}s",
        }
        with self.explained(""):
            self._objects = S3Store(
                bucket,
                prefix="/".join(segments) or None,
                config=config,  # type: ignore[arg-type]
                client_options={"allow_http": True, "connect_timeout": f"{_CONNECT_S}s", "timeout": f"{_ANSWER_S}s"},
                retry_config={"max_retries": _RETRIES, "retry_timeout": timedelta(seconds=_RETRYING_S)},
            )

    def filesystem(self, folder: str) -> pyarrow.fs.FileSystem:
        return pyarrow.fs.SubTreeFileSystem(f"{self._root}/{folder}", self._arrow)

    def read(self, name: str) -> bytes | None:
        with self.explained(name):
            try:
                return bytes(self._objects.get(name).bytes())
            except FileNotFoundError as error:
                if "NoSuchBucket" in str(error):
                    raise
                return None

    def write(self, name: str, content: bytes) -> None:
        with self.explained(name):
            self._objects.put(name, content, use_multipart=False)

    def create(self, name: str, content: bytes) -> bool:
        with self.explained(name):
            try:
                self._objects.put(name, content, mode="create")
            except AlreadyExistsError:
                return False
        return True

    def sync(self, folder: str, names: Iterable[str]) -> None:
        """An object is there for good once its upload has ended."""

    def delete(self, name: str) -> None:
        with self.explained(name), suppress(FileNotFoundError):
            self._objects.delete(name)

    def names(self, folder: str = "") -> list[str]:
        with self.explained(folder):
            listed = self._objects.list_with_delimiter(folder or None)["objects"]
        return sorted(one["path"].rpartition("/")[2] for one in listed)

    def check_writable(self) -> None:
        """A server that ignores the condition would let two writers commit one version, and lose the first's rows."""
        name = f"state/probe-{uuid.uuid4().hex}"
        self.names()  # some servers would make a mistyped bucket at the first write
        self.write(name, b"first")
        try:
            with self.explained(name), suppress(NotSupportedError):
                try:
                    self._objects.put(name, b"second", mode="create")
                except AlreadyExistsError:
                    return
                except BaseError as error:
                    if "NotImplemented" not in str(error):
                        raise
        finally:
            self.delete(name)
        raise InputError(
            f"{self.uri}: the S3 server does not honour conditional writes (If-None-Match), "
            "without which commits can be lost; upgrade it, or use a folder"
        )

    def explain(self, name: str, error: Exception) -> FabricscopeError:
        text = str(error)
        cause = next((cause for pattern, cause in _CAUSES.items() if re.search(pattern, text)), None)
        if cause:
            return UnavailableError(f"{self.uri}: {cause.format(source=self._access.source)}")
        return UnavailableError(f"{self._shown(name)}: {one_line(self._access.hide_in(text))}")

    @cached_property
    def _arrow(self) -> pyarrow.fs.FileSystem:
        access = self._access
        return pyarrow.fs.S3FileSystem(
            access_key=access.key,
            secret_key=access.secret,
            session_token=access.token,
            region=access.region,
            endpoint_override=access.endpoint,
            connect_timeout=_CONNECT_S,
            request_timeout=2 * _ANSWER_S,
            retry_strategy=pyarrow.fs.AwsStandardS3RetryStrategy(_RETRIES),
            allow_delayed_open=True,
            tls_ca_file_path=os.environ.get("SSL_CERT_FILE"),
        )

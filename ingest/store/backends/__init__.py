"""Where a store is kept: a folder, or S3."""

import os
import re
from pathlib import Path

from fabricscope.ingest.store.backends.location import Folder, Location
from fabricscope.model.errors import InputError

_NOT_FOR_DELTA = re.compile(r"[][^|\\]|%[0-9A-Fa-f]{2}")


def locate(given: str | os.PathLike[str]) -> Location:
    text = os.fspath(given)
    scheme, separator, rest = text.partition("://")
    if separator and scheme.lower() == "s3":
        from fabricscope.ingest.store.backends.s3 import Bucket

        return Bucket(rest)
    if separator:  # the rest may hold a password
        raise InputError(f"{scheme}:// is not supported: a store is a folder, or s3://BUCKET/PREFIX")
    if text.lower().startswith("s3:/"):
        raise InputError("a store on S3 is s3://BUCKET/PREFIX, with two slashes; in Python, give it as a str")
    if not text:
        raise InputError("the store's name is empty: give a folder, or s3://BUCKET/PREFIX")
    folder = Path(text).expanduser().resolve()
    if unusable := _NOT_FOR_DELTA.search(str(folder)):
        raise InputError(f"{folder}: Delta Lake cannot use a path with {unusable[0]!r} in it; choose another folder")
    return Folder(folder)

"""Joins the Ray cluster that RAY_ADDRESS names, or starts one that stays on this machine."""

import logging
import os
import site
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from fabricscope.model.errors import InputError, UnavailableError

# Loopback only, and no usage reports. Ray reads the first as it is imported.
_PRIVATE = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
_OBJECT_STORE_BYTES = 2**30


@contextmanager
def ray_cluster() -> Iterator[tuple[Any, dict[str, str]]]:
    """The `ray` module, and the variables that its workers have to set again."""
    address = os.environ.get("RAY_ADDRESS", "local")
    with ExitStack() as stack:
        options: dict[str, Any] = {"logging_level": logging.ERROR, "log_to_driver": False}
        variables, restored = {}, {}
        if address == "local":
            # Even with reports off, Ray asks the clouds' metadata addresses where it is, unless it finds this file.
            home = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="ray-", ignore_cleanup_errors=True)))
            (home / "ray_bootstrap_config.yaml").write_text("{}")
            variables = {**_PRIVATE, "HOME": str(home), "PYTHONUSERBASE": site.getuserbase()}
            restored = {"HOME": str(Path.home())}
            options |= {"include_dashboard": False, "object_store_memory": _OBJECT_STORE_BYTES}
        with _environment(variables):
            try:
                import ray
            except ImportError:
                raise InputError("the Ray engine needs an extra: pip install 'fabricscope[ray]'") from None
            if not ray.is_initialized():
                try:
                    ray.init(address, **options)
                except (ConnectionError, ValueError, RuntimeError) as error:
                    raise UnavailableError(f"Ray at {address}: {str(error).splitlines()[0]}") from None
                stack.callback(ray.shutdown)
            else:
                restored = {}
        yield ray, restored


@contextmanager
def _environment(variables: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value

from pathlib import Path
from tempfile import TemporaryDirectory

from fabricscope.cli.output import note


def command() -> None:
    """Compile the service's inner loops now, so that its first start after installing does not have to."""
    from fabricscope.service.warm_up import warm_up

    note("Compiling, which takes about a minute the first time.")
    with TemporaryDirectory(prefix="fabricscope-compile-") as scratch:
        warm_up(Path(scratch))
    note("Compiled.")

"""`torchrun -m fabricscope.agent train.py ARG...` runs a script, or `-m MODULE`, as Python would, with the agent."""

import runpy
import sys
from pathlib import Path
from typing import NoReturn

from fabricscope.agent import start

_USAGE = "usage: torchrun [OPTIONS] -m fabricscope.agent (SCRIPT | -m MODULE) [ARG...]"


def main(arguments: list[str]) -> None:
    is_module = arguments[:1] == ["-m"]
    sys.argv = arguments[is_module:]
    if not sys.argv or sys.argv[0].startswith("-"):
        _refuse(_USAGE)
    if is_module:
        start()
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    elif (script := Path(sys.argv[0])).exists():
        sys.path[: not getattr(sys.flags, "safe_path", False)] = [str(script.resolve().parent)]
        start()
        runpy.run_path(str(script.absolute()), run_name="__main__")
    else:
        _refuse(f"fabricscope.agent: {script}: no such file\n{_USAGE}")


def _refuse(why: str) -> NoReturn:
    print(why, file=sys.stderr)
    sys.exit(2)


if __name__ == "__main__":
    main(sys.argv[1:])

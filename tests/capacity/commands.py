"""Runs a command in this process, which spares the second that starting one takes."""

import json

from typer.testing import CliRunner

from fabricscope.cli.main import build_app


def run(*args, status=0):
    done = CliRunner().invoke(build_app(args[0]), list(map(str, args)), catch_exceptions=False)
    assert done.exit_code == status, done.output
    return done


def report(*args, status=0):
    return json.loads(run(*args, "--format", "json", status=status).stdout)

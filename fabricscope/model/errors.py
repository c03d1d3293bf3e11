"""Errors that a user is meant to read. The command line prints them without a traceback."""


class FabricscopeError(Exception):
    """The base of every error that fabricscope raises on purpose. Its message names the place, cause and fix."""


class InputError(FabricscopeError):
    """A file, argument or setting cannot be used as it is."""


class UnavailableError(FabricscopeError):
    """Something outside is missing or does not answer: a broker, a program, a port, a disk."""

"""DuckDB over a store: the connection, the named queries, and the queries behind the pages."""

from fabricscope.analytics.sql.connection import Connection, connect

__all__ = ["Connection", "connect"]

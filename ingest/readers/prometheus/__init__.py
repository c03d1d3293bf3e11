"""Prometheus' series as rows of our tables, whether they come from a page, a saved answer or a server."""

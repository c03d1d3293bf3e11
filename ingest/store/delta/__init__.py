"""One Delta table: its log, its files and its commits."""

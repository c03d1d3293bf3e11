"""One small reader for each format. `ingest.readers.registry` lists them."""

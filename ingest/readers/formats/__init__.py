"""One small reader for each format. `fabricscope.ingest.readers.registry` lists them."""

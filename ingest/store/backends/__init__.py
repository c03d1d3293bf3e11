"""Where a store is kept: a folder, or S3."""

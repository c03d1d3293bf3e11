"""The queries behind the pages and reports, one file a subject."""

"""Where traffic goes, with and without a failure."""

"""The command line. It calls the layers beneath it, and prints."""

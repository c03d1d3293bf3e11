"""The cabling as detectors ask about it."""

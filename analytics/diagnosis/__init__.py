"""What detectors see, and how their findings become one incident a root."""

"""Other tools' topics and exporters as live sources."""

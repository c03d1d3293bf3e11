"""Job logs, kernel logs, journals and syslog, as events."""

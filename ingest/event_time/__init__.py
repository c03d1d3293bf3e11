"""When a row happened: watermarks, and devices' clocks."""

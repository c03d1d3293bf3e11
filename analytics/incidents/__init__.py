"""How findings become one incident a root: what explains what, what it costs, and when it is over."""

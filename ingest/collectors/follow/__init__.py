"""`send --follow`: growing files and pipes, published as their lines arrive."""

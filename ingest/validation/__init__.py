"""What outside rows must pass before they are stored."""

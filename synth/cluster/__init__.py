"""A production cluster: a scheduler, jobs that are parallel in several ways, and nodes that fail."""

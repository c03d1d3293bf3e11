"""The receiver that takes a faulty node out of its scheduler, and puts it back."""

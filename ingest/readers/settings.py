"""What users can tell the readers."""

from fabricmodel.settings import Settings


class ReaderSettings(Settings):
    pass

"""The on-disk format, defined once, and its reader."""

"""The `Loader`, and its saved state."""

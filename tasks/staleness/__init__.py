"""What a cache was made from, and whether that still holds."""

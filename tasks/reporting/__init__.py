"""Shows what a mixture will deliver, before any training."""

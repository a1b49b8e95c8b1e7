"""All that exists only so that what earlier releases wrote still opens."""

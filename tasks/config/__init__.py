"""Definitions in gin: parses files, resolves bindings, and applies them."""

"""Definitions in gin: parsing files, resolving bindings,
and applying them to tasks and mixtures.
"""

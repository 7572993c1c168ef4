"""Argument validation, caching, shared storage, distributed helpers and progress bars."""

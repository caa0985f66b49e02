"""Puts the store behind the prefix caches of other engines."""

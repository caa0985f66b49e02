"""HTTP: access checks, and one module for each protocol."""

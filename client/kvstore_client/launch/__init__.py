"""Starts other programs: daemons, a server that coding agents share, and those agents."""

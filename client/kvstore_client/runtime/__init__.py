"""Runs models: the scheduler, its sequences, batches and sampling."""

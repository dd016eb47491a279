"""Probes and model profiles as data, and their loaders."""

"""Runs the model and keeps the results. Never prints, and knows no interface."""

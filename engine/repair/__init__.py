"""Repairing glitch tokens: one module for each method, the scorecard, and saving."""

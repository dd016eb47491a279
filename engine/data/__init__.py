"""Finds a run's glitch tokens in the user's files, with the run's tokenizer alone."""

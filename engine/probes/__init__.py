"""Asking a model about tokens: prompts, batches, decoding and the control check."""

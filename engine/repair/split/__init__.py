"""The repair that changes the tokenizer."""

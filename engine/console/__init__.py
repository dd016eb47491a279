"""One question about a token, answered by the original and the fixed model."""

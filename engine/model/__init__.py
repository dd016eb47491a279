"""Loading a model, reading its vocabulary and running it."""

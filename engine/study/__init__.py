"""The paper's analysis of a model, and its comparison of methods."""

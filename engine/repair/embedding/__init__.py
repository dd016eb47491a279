"""The embedding repair: new rows that make a token do what its teacher does."""

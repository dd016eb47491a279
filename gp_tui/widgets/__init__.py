"""Parts that the panes are built from."""

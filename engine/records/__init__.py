"""Plain data that every layer shares. It needs no model and reads no file."""

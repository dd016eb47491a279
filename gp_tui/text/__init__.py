"""Wording that the commands, the app and the reports share."""

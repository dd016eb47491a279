"""Where a scan's model runs: in this process, or behind a server."""

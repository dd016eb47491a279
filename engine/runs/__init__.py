"""The run folder: the only state there is. Readable without the model or torch."""

"""Finding glitch tokens: probes, features, the classifier and the scan."""

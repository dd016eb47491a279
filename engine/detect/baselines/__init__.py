"""The other published ways of choosing which tokens to test."""

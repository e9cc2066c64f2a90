"""Next-place recommendation (FedKG)."""

"""The shared track: released histograms, then the shared model."""

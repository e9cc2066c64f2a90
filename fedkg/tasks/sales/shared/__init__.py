"""The shared track: one object for each stage."""

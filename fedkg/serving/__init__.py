"""A personal model over HTTP. Its answers are as sensitive as the silo's data."""

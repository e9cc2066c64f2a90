"""A silo's table, with columns of any names and types."""

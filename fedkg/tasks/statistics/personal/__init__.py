"""A silo's own figures. They never leave it."""

"""The release: the only way in which anything that depends on a silo's data leaves it."""

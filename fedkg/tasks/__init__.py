"""The built-in tasks. They register through the entry-point group `fedkg.tasks`, like any other."""

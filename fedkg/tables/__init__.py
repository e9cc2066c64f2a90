"""One reader and one writer for users' tables."""

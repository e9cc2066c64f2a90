"""The personal track. It reads the whole silo, so nothing here may feed a release."""

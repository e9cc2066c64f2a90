"""The personal track. Nothing here feeds a release."""

class SecurityError(Exception):
    """A key, signature, certificate or sum did not pass its check."""

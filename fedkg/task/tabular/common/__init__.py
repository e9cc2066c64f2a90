"""What both tracks use."""

"""The report's sections for next places."""

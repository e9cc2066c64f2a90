"""What both tracks use: groups, bounded contributions, and estimates with their intervals."""

"""What every service needs: logs, metrics, settings and names."""

"""Private federated learning across organisations."""

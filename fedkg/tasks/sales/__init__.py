"""Sales forecasting (KDPFL)."""

"""Tabular prediction, with the target and the shared columns in the job."""

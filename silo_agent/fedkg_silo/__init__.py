"""The silo agent: makes releases within its policy and ledger, and keeps the personal model."""

"""The shared track: one vector of totals, released again and again."""

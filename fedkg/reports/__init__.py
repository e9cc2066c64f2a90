"""Self-contained HTML pages: a job's report, and the parts that a silo's report and `/docs` share with it."""

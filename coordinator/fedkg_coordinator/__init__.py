"""The coordinator: sums the silos' releases and runs the jobs."""

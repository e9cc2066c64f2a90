"""Private statistics: counts, sums, means, histograms and quantiles, by groups that a job declares."""

"""Turn the sums that a step takes into the paper's measures, and write the record."""

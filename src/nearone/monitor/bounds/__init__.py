"""Certify a run: the full level's sums, the conditions that it meets, and its bounds."""

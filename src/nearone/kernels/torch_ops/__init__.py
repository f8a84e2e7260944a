"""The back end for whatever the compiled ones cannot take: a program as torch operations."""

"""Keeps the benchmarks' results in docs/results, and makes the manuals' tables and plots of them."""

"""The tables and plots of the manuals, made from the published results of the benchmarks."""

"""The op behind `composite` and `composite_densities`."""

"""What the nox sessions and `gpu-check` are made of."""

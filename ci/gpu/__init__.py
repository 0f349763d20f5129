"""`ci/gpu-check`. It needs neither nox, nor pip, nor a network."""

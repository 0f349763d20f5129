"""Products, linear scans and compositing, against stock torch, and JAX if it is installed."""

import compositing
import products
import scans
from harness import main

import prodgrad

if __name__ == "__main__":
    main("prodgrad", prodgrad.build_info(), products.GROUPS + scans.GROUPS + compositing.GROUPS)

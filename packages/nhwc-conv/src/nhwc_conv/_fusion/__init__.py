"""The parts of `fuse`: tracing a module, finding its chains, and running them."""

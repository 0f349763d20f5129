"""Chooses what serves CPU tensors.

`python -m support.kernels LIBRARIES ARGUMENTS...` is `python ARGUMENTS...` on the host-run kernels.
"""

import runpy
import sys
from pathlib import Path

ISAS = {"avx512": "avx512", "avx2": "avx2", "baseline": "default"}
HOST_ORDERS = {"cuda-host": "ascending", "cuda-host-descending": "descending"}


def use(kernels, libraries=None):
    """For the packages that are imported from now on."""
    from gradops_utils import loader

    load_installed = loader.load_cpu

    def load_cpu(folder, isa):
        if kernels == "reference":
            return None
        folder = libraries.resolve() / folder.parent.name if libraries else folder
        load_installed(folder, "cuda_host" if kernels in HOST_ORDERS else isa)
        return "cuda" if kernels in HOST_ORDERS else "cpu"

    loader.load_cpu = load_cpu


if __name__ == "__main__":
    use("cuda-host", Path(sys.argv[1]))
    if sys.argv[2] == "-m":
        del sys.argv[:3]
        runpy.run_module(sys.argv[0], run_name="__main__")
    else:
        del sys.argv[:2]
        sys.path.insert(0, str(Path(sys.argv[0]).parent))
        runpy.run_path(sys.argv[0], run_name="__main__")

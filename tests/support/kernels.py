"""Chooses what serves CPU tensors."""

ISAS = {"avx512": "avx512", "avx2": "avx2", "baseline": "default"}
HOST_ORDERS = {"cuda-host": "ascending", "cuda-host-descending": "descending"}
EMULATED = "avx512-emulated"


def use(kernels, libraries=None):
    """For the packages that are imported from now on."""
    from gradops_utils import loader

    load_installed = loader.load_cpu

    def load_cpu(folder, isa):
        if kernels == "reference":
            return None
        folder = libraries.resolve() / folder.parent.name if libraries else folder
        if kernels in HOST_ORDERS:
            load_installed(folder, "cuda_host")
            return "cuda"
        return load_installed(folder, "avx2" if kernels == EMULATED else isa)

    loader.load_cpu = load_cpu
    if kernels == EMULATED:
        loader.cpu_isa = lambda: "avx512"  # The routes follow it.

import pytest


@pytest.fixture
def accumulator(request, device):
    """From a dtype to the one that the kernels under test multiply it in."""
    import torch  # Not before the options have chosen an instruction set.

    on_cuda = device == "cuda" or request.config.option.kernels.startswith("cuda")
    return lambda dtype: torch.promote_types(dtype, torch.float32 if on_cuda else torch.float64)

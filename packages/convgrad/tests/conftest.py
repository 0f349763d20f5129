import pytest


@pytest.fixture
def registered():
    """With Opacus's own samplers back afterwards."""
    from opacus import GradSampleModule

    import convgrad  # Not before the plugin has chosen an instruction set.

    before = dict(GradSampleModule.GRAD_SAMPLERS)
    convgrad.opacus.register()
    yield
    GradSampleModule.GRAD_SAMPLERS.clear()
    GradSampleModule.GRAD_SAMPLERS.update(before)

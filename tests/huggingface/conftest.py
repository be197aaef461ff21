import pytest


@pytest.fixture(autouse=True)
def fresh_accelerate():
    """Accelerate keeps its settings in the process."""
    state = pytest.importorskip("accelerate.state")
    yield
    state.AcceleratorState._reset_state(reset_partial_state=True)
    state.GradientState._reset_state()

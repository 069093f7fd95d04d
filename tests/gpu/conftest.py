import pytest
import torch


@pytest.fixture(autouse=True, scope="session")
def needs_a_gpu():
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU, and `make test-gpu`")

import os
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ.setdefault("RLKERN_TUNE", "0")  # or a GPU would tune for every tiny model
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when Triton's kernels are first imported

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=25,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def public_data():
    folder = Path(os.environ.get("RLKERN_DATA", Path(__file__).parents[2] / "shared" / "data"))
    if not folder.is_dir():
        pytest.skip("set RLKERN_DATA to a folder with the public data sets")
    return folder


@pytest.fixture(autouse=True)
def fresh_accelerate():
    """accelerate keeps one state a process, and refuses to change its precision or device."""
    yield
    if state := sys.modules.get("accelerate.state"):
        state.AcceleratorState._reset_state(reset_partial_state=True)

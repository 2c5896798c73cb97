import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

import hvexport  # noqa: F401  (switches telemetry off before a test imports a runtime)

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=40,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def data_folder():
    """Real photos (`data/`) and trained weights (`weights/`), which the project does not ship."""
    folder = os.environ.get("HVEXPORT_TEST_DATA")
    if not folder:
        pytest.skip("set HVEXPORT_TEST_DATA to a folder of photos and weights")
    return Path(folder)

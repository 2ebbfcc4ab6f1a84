"""The plots are tested without a display."""

import matplotlib
import pytest
from matplotlib.figure import Figure

matplotlib.use("agg")


@pytest.fixture
def ax():
    return Figure().subplots()

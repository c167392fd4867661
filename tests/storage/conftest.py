import pytest

from ratioflax.storage import leases, paths
from support.fake_bucket import mock_bucket


@pytest.fixture
def bucket(tmp_path, monkeypatch):
    """A directory in a mock bucket that is stored under `tmp_path`. Leases expire in 0.8 s."""
    monkeypatch.setattr(leases, "LEASE_SECONDS", 0.8)
    monkeypatch.chdir(tmp_path)
    with mock_bucket(tmp_path):
        yield paths.resolve_path("gs://bucket/run")

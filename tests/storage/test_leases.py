import pytest

from pcnet_jax import PcnetError
from pcnet_jax.storage import leases


def test_lease_is_refused_while_renewed_and_acquired_after_expiry(tmp_path, monkeypatch):
    monkeypatch.setattr(leases, "RENEWAL_SECONDS", 0.05)
    monkeypatch.setattr(leases, "EXPIRY_SECONDS", 2)
    url, lock_path = tmp_path.as_uri(), tmp_path / ".lock"
    with leases.hold_lease(url), pytest.raises(PcnetError, match="Another run is using"):
        leases.hold_lease(url).__enter__()
    assert not lock_path.exists()
    lock_path.write_text("left by a killed run")
    with leases.hold_lease(url):
        assert "killed" not in lock_path.read_text()

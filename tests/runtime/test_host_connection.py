import os

from pcnet_jax.runtime import hosts


def test_coordinator_binds_only_to_its_address(monkeypatch):
    initialize_calls = []
    monkeypatch.setenv("XLA_FLAGS", os.environ.get("XLA_FLAGS", ""))  # `connect_hosts` changes it; this restores it.
    monkeypatch.setattr("jax.distributed.initialize", lambda *_, **options: initialize_calls.append(options))
    hosts.connect_hosts("192.0.2.1:8476", 2, 0)
    assert initialize_calls[0]["coordinator_bind_address"] == "192.0.2.1:8476"

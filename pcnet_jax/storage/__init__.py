"""Atomic file writes, fingerprints, the journals of output directories, leases and Orbax checkpoints."""

"""Upgrades stored files on read, so that the rest of the package sees only current schemas."""

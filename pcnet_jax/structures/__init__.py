"""Boxes, instances and label maps, and the geometry of their masks. Nothing here reads or writes files."""

"""Scheduling on devices and hosts, batching, prefetching and the compilation cache."""

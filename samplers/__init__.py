"""Guidance, conditioning, noise schedules and solvers, independent of any backend."""

"""Fault campaigns: sites, sampling, the engine, and running them on a cluster."""

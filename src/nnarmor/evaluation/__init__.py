"""Measuring a hardened model."""

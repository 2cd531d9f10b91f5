"""Verdicts: proofs in float64 that allow for the model's rounding, and counterexamples that were run."""

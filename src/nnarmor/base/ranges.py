"""The ranges of diagnostic coverage in IEC 61508, and where each begins."""

RANGES = {"none": 0.0, "low": 0.6, "medium": 0.9, "high": 0.99}

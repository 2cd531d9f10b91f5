"""Ten published detectors, fitted and judged beside the sanitizer."""

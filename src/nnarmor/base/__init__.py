"""What every part shares: errors, limits, safe writing, progress and rates."""

"""What every network shares: limits, padding and first weights."""

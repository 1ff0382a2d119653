"""What one pass of a network costs."""

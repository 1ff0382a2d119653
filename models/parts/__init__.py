"""What tasks share, and the pieces of single tasks."""

"""Following whatever a task holds, at any depth: to save what training changed, and to undo what validation did."""

"""Tasks, networks and losses."""

"""Tasks, networks and losses."""

from kairkit.core.names import answer_for

answer_for(__name__)

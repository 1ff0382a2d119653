"""Datasets, and what they share."""

from kairkit.core.names import answer_for

answer_for(__name__)

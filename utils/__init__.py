"""KAIR's toolbox, for scripts written against it."""

from kairkit.core.names import answer_for

answer_for(__name__)

"""KAIR's building blocks, which `models.basicblock` offers. Our own networks are built from `..layers`.

Attribute names are the keys of saved files, and the order in which layers are built decides what a seed draws for each.
"""

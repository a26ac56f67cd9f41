"""Coarser and finer discretisations of a problem, and the transfers between them."""

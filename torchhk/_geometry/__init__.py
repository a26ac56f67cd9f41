"""Meshes, clouds, data sets and graphs behind the `Domain` interface, in normalised units."""

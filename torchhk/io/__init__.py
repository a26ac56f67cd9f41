"""Readers for meshes, point clouds and tables, and a PLY writer."""

from .ply import write_ply
from .reading import SUFFIXES, Shape, load, read, read_shape

__all__ = ["SUFFIXES", "Shape", "load", "read", "read_shape", "write_ply"]

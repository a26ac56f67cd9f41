"""Preprocessing and solving many shapes as one block-diagonal problem.

The number of tensor operations does not grow with the number of shapes. B shapes have N points and n nodes in total.
"""

"""Validation, tensor helpers, torch context, autograd guards, memory checks, progress, atomic files and compilation."""

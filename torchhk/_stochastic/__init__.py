"""Brownian motion on an atlas of charts."""

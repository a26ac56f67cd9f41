"""Repair of an input mesh or point cloud before any operator is assembled, and the report of what was changed."""

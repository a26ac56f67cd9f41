"""Triangle meshes: intrinsic triangulations and their Laplacians."""

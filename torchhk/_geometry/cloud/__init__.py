"""Point clouds: charts, Voronoi cells, dimension estimation and classification."""

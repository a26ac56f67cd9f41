"""Draw the README's image: python gallery.py armadillo.ply heat.png

The armadillo is from the Stanford 3D Scanning Repository of the Stanford Computer Graphics Laboratory.
"""

import sys

from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from PIL import Image

import torchhk
from torchhk import plot


def main(shape_path, image_path):
    manifold = torchhk.load(shape_path)
    chest = manifold.points.mean(0) + manifold.points.std(0) * manifold.points.new_tensor([0, -0.25, 0.6])
    source = int((manifold.points - chest).norm(dim=1).argmin())
    time = 0.006 * manifold.time_unit
    distance = manifold.distance([source])[0]
    fields = {
        "heat kernel signature": manifold.hks()[:, 5].log(),
        "an eigenfunction": manifold.spectrum(64).vectors[:, -1],
        "geodesic distance": -distance / distance.max() + 0.12 * (60 * distance / distance.max()).cos(),
        "heat from a point": manifold.heat_kernel([source], time)[0, 0],
    }
    paths = manifold.walk([source], time / 2, walkers=5, seed=0, paths=True).paths

    figure = Figure((12.5, 3.2), dpi=260)
    panels = figure.subplots(1, 5, subplot_kw={"projection": "3d"})
    figure.subplots_adjust(0, 0, 1, 0.9, wspace=0)
    for ax, (title, values) in zip(panels, fields.items()):
        plot.field(manifold, values, ax=ax, title=title, towards=source, colorbar=False)
    plot.trajectories(manifold, paths, ax=panels[-1], title="Brownian paths", towards=source)
    for ax in panels:
        ax.set_box_aspect(manifold.points.amax(0).sub(manifold.points.amin(0)).tolist(), zoom=1.4)
        ax.set_title(ax.get_title(), y=1.14, fontsize=14)
        ax.patch.set_visible(False)

    # Triangle edges are aliased, so the image is rendered large and downsampled. A palette keeps the file small.
    pixels, size = FigureCanvasAgg(figure).print_to_buffer()
    image = Image.frombytes("RGBA", size, pixels).convert("RGB").reduce(2)
    image.quantize(method=Image.Quantize.MAXCOVERAGE, kmeans=1).save(image_path, optimize=True)


if __name__ == "__main__":
    main(*sys.argv[1:])

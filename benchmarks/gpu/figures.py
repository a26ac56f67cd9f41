"""Generated shapes with the difficulties of real ones: limbs, wrinkles, thin parts and non-uniform sampling."""

import math

import torch

from torchhk import shapes

from ..measuring import compute_face_areas, sample_surface


def generate_mesh(vertex_count, seed=0):
    """Return a closed, wrinkled mesh of about `vertex_count` vertices, with five limbs of elongated triangles."""
    points, faces = shapes.cube(1 + max(2, round(math.sqrt(vertex_count / 6))))
    directions = torch.nn.functional.normalize(points)
    tips = shapes.sphere(5, seed=seed)
    limbs = (directions @ tips.T - 1).mul(30).exp() @ tips
    wrinkles = (directions @ (14 * shapes.sphere(3, seed=seed + 1)).T).sin().prod(1, keepdim=True)
    return (directions * (1 + 0.03 * wrinkles) + limbs) * points.new_tensor([1, 0.8, 0.6]), faces


def generate_scan(point_count):
    """Return a noisy cloud with a fin and spikes that are a few spacings thick. One side is sampled more sparsely."""
    points, faces = generate_mesh(max(point_count // 2, 20_000))
    spacing = math.sqrt(compute_face_areas(points, faces).sum() / point_count)
    directions = torch.nn.functional.normalize(points)
    tips = shapes.sphere(8, seed=7)
    fin = (points[:, 1] / (2 * spacing)).square().neg().exp() * directions[:, 2].clamp(min=0).square()
    spikes = ((directions @ tips.T - 1) / (3 * spacing) ** 2).exp() @ tips
    candidates = sample_surface(points + 0.4 * fin[:, None] * directions + 0.4 * spikes, faces, 2 * point_count)
    generator = torch.Generator().manual_seed(1)
    indices = torch.multinomial(2 + candidates[:, 0].mul(2).tanh(), point_count, generator=generator)
    return candidates[indices] + 0.05 * spacing * torch.randn(point_count, 3, generator=generator)

"""Inputs, losses and tolerances that the tests of eigenpairs and of their gradients share."""

import torch
from helpers import make_generator

TOLERANCES = {torch.float32: 0.01, torch.float64: 1e-3}


def make_noise(*shape, seed=0):
    return torch.randn(shape, generator=make_generator(seed), dtype=torch.float64, device="cpu")


def replicate_mesh(mesh, count):
    points, faces = mesh
    translated = [(points + 4 * i, faces + i * len(points)) for i in range(count)]
    return tuple(torch.cat(parts) for parts in zip(*translated))


def make_ring_weights(size):
    edges = torch.eye(size).double().roll(1, 0)
    return edges + edges.T


def compute_heat_outputs(m, k, time):
    """Return [3, N] functions of k eigenpairs that do not depend on the basis within an eigenspace."""
    values, vectors = m.spectrum(k)
    decay, initial = (-time * values).exp(), (1 + make_noise(len(m))).to(vectors)
    diffused = vectors @ (decay * (vectors.T @ (m.mass * initial)))
    return torch.stack([vectors.square() @ decay, diffused, vectors.square().sum(1)])


def compute_losses(results):
    """Return a randomly weighted sum of each row of `results`."""
    return (results * make_noise(*results.shape, seed=2).to(results)).flatten(1).sum(1)


def compute_gradients(x, function):
    x = x.clone().requires_grad_()
    rows = [torch.autograd.grad(loss, x, retain_graph=True)[0] for loss in compute_losses(function(x))]
    return torch.stack(rows).flatten(1).double()

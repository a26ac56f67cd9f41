"""Deform a sphere by gradient descent until its heat kernel signature matches an ellipsoid's."""

import torch

import torchhk


def main(step_count=300, device="cpu"):
    sphere, faces = torchhk.shapes.icosphere(2)
    sphere = sphere.to(device)
    times = [0.1, 0.2, 0.4, 0.8, 1.6]
    # method="laplacian" is smooth in the points, and faster than refining the mesh at every step.
    target = torchhk.Manifold(sphere * sphere.new_tensor([1.5, 1.0, 0.7]), faces).hks(times, method="laplacian").log()

    points = torch.nn.Parameter(sphere.clone())
    manifold = torchhk.Manifold(points, faces)  # tracks the optimiser's in-place updates of `points`
    optimiser = torch.optim.Adam([points], lr=0.01)
    losses = []
    for _ in range(step_count):
        optimiser.zero_grad()
        loss = (manifold.hks(times, method="laplacian").log() - target).square().mean()
        loss.backward()
        optimiser.step()
        losses.append(loss.item())
    print(f"the loss decreased from {losses[0]:.2e} to {losses[-1]:.2e}, by a factor of {losses[0] / losses[-1]:.0f}")
    return losses


if __name__ == "__main__":
    main()

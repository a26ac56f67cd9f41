"""Recover a diffusion time from a noisy observation of the diffused field."""

import torch

import torchhk


def main(true_time=0.37, device="cpu"):
    manifold = torchhk.Manifold(*torchhk.shapes.creature()).to(device)
    initial_field = (manifold.points[:, 2:] > 0.5).double()
    noise = torch.randn(initial_field.size(), generator=torch.Generator().manual_seed(0)).to(initial_field)
    observed = manifold.diffuse(initial_field, [true_time])[0] + 0.01 * noise

    layer = torchhk.nn.HeatDiffusion(1, times=0.01).to(device, torch.float64)
    optimiser = torch.optim.LBFGS(layer.parameters(), max_iter=50, line_search_fn="strong_wolfe")

    def compute_loss():
        optimiser.zero_grad()
        loss = (manifold.mass @ (layer(initial_field, manifold) - observed).square()).sum()
        loss.backward()
        return loss

    optimiser.step(compute_loss)
    print(f"estimated time {layer.times.item():.4f}, true time {true_time}")
    return layer.times.item()


if __name__ == "__main__":
    main()

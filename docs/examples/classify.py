"""Train DiffusionNet on SHREC'11, with 10 shapes of each class, and test it on the other 10.

python classify.py shrec11.tar.xz, or on several devices: torchrun --nproc-per-node 2 classify.py shrec11.tar.xz
"""

import os
import sys
import tarfile
import tempfile
from pathlib import Path

import torch
from torch import distributed
from torch.utils.data import DataLoader, DistributedSampler

import torchhk
from torchhk import nn


def load_samples(labelled_paths, device, model):
    """Return a (manifold, features, label) triple for each (path, label) pair. The meshes are prepared as one batch."""
    meshes = [torchhk.read(path) for path, _ in labelled_paths]
    batch = model.prepare([(points.to(device, torch.float32), faces) for points, faces in meshes])
    with torch.no_grad():
        features = nn.HKS(16, method="laplacian").to(device)(batch).log()
    return list(zip(batch.shapes, features.split(batch.sizes), (label for _, label in labelled_paths)))


def main(archive_path, epochs=20, device="cpu"):
    rank = distributed.get_rank() if distributed.is_initialized() else 0
    world_size = distributed.get_world_size() if distributed.is_initialized() else 1
    torch.manual_seed(0)
    model = nn.DiffusionNet(16, 30, width=32, per_shape=True).to(device)
    with tempfile.TemporaryDirectory() as directory, tarfile.open(archive_path) as archive:
        archive.extractall(directory, filter="data")
        class_directories = sorted(Path(directory).glob("*/*/"))
        paths_by_class = [sorted(path.glob("*.obj")) for path in class_directories]
        training_paths = [(path, label) for label, paths in enumerate(paths_by_class) for path in paths[:10]]
        test_paths = [(path, label) for label, paths in enumerate(paths_by_class) for path in paths[10:]]
        training_set = load_samples(training_paths, device, model)
        test_set = load_samples(test_paths, device, model)
    std, mean = torch.std_mean(torch.cat([features for _, features, _ in training_set]), 0)

    sampler = DistributedSampler(training_set, world_size, rank)
    loader = DataLoader(training_set, max(1, 10 // world_size), sampler=sampler, collate_fn=nn.collate)
    training_model = torch.nn.parallel.DistributedDataParallel(model) if world_size > 1 else model
    optimiser = torch.optim.AdamW(model.parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 1e-2, total_steps=epochs * len(loader))
    for epoch in range(epochs):
        sampler.set_epoch(epoch)
        for batch, features, labels in loader:
            optimiser.zero_grad()
            logits = training_model((features - mean) / std, batch)
            torch.nn.functional.cross_entropy(logits, labels.to(device), label_smoothing=0.2).backward()
            optimiser.step()
            schedule.step()

    batch, features, labels = nn.collate(test_set)
    with torch.no_grad():
        accuracy = (model((features - mean) / std, batch).argmax(1).cpu() == labels).double().mean().item()
    if rank == 0:
        print(f"test accuracy {accuracy:.1%}")
    return accuracy


if __name__ == "__main__":
    has_cuda = torch.cuda.is_available()
    device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", "0"))) if has_cuda else torch.device("cpu")
    if distributed.is_torchelastic_launched():
        distributed.init_process_group("nccl" if has_cuda else "gloo", device_id=device if has_cuda else None)
    main(sys.argv[1], *map(int, sys.argv[2:]), device=device)
    if distributed.is_initialized():
        distributed.destroy_process_group()

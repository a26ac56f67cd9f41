"""Programs that tests run in subprocesses: `python processes.py COMMAND [ARGUMENT...]`. Each prints its result."""

import json
import multiprocessing
import os
import sys
from pathlib import Path

import numpy as np
import psutil
import torch
from batch_shapes import make_network
from helpers import make_bumpy_sphere

from torchhk import Manifold, Settings, WalkSettings, shapes

LOOPBACK_INTERFACE = "lo0" if sys.platform == "darwin" else "lo"


class ShapeDataset(torch.utils.data.Dataset):
    """Its items use the k-d tree, FAISS, the factorisation, the eigensolver and the simulator."""

    def __init__(self):
        self.shared_mesh = Manifold(*make_bumpy_sphere(4))  # workers inherit the caches that the parent fills

    def __len__(self):
        return 3

    def __getitem__(self, index):
        if index == 0:
            manifold = self.shared_mesh
        elif index == 1:
            manifold = Manifold(shapes.sphere(2500))
        else:
            manifold = Manifold(shapes.embed(shapes.sphere(1500), 40))
        manifold.walk([0], [0.05], walkers=5000)
        return torch.cat([manifold.hks([0.2])[:, 0], manifold.heat_kernel([0], [500.0])[0, 0]])


def run_data_loaders(*start_methods):
    """Print, by start method, the largest relative difference between this process's items and those of workers."""
    dataset = ShapeDataset()
    expected_items = [dataset[index] for index in range(len(dataset))]
    differences = {}
    for start_method in start_methods:
        worker_count = 2 if start_method == "fork" else 1  # forked workers share state, and spawned ones do not
        loader = torch.utils.data.DataLoader(
            dataset, batch_size=None, num_workers=worker_count, multiprocessing_context=start_method, timeout=100
        )
        pairs = zip(loader, expected_items, strict=True)
        differences[start_method] = max(float((actual / expected - 1).abs().max()) for actual, expected in pairs)
    print(json.dumps(differences))


def run_rank(rank, store_path):
    """Run one of two ranks of a distributed walk, and print its estimate. Then rank 1 exits, and rank 0 walks again."""
    os.environ["GLOO_SOCKET_IFNAME"] = LOOPBACK_INTERFACE
    torch.set_num_threads(1)
    torch.distributed.init_process_group("gloo", f"file://{store_path}", rank=int(rank), world_size=2)
    manifold = Manifold(*make_bumpy_sphere(), settings=Settings(walk=WalkSettings(distributed=True)))

    def print_estimate():
        value, stderr = manifold.hks([0.3], at=range(30), walkers=999, seed=0, stderr=True)
        estimate = {"value": value.tolist(), "stderr": stderr.tolist(), "distinct": len(endpoints.unique(dim=0))}
        print(json.dumps(estimate), flush=True)

    endpoints = manifold.walk([0], [0.1], walkers=101, seed=0).positions[0, 0]
    print_estimate()
    torch.distributed.barrier()
    if rank == "1":
        os._exit(1)
    print_estimate()


class CachedShapeDataset(torch.utils.data.Dataset):
    """Every item prepares the same shapes through `cache_directory`, and is a network's result on them."""

    SHAPE_COUNT = 6

    def __init__(self, cache_directory):
        self.cache_directory = cache_directory

    def __len__(self):
        return 6

    @torch.no_grad()
    def __getitem__(self, index):
        net = make_network(eigenpairs=16)
        meshes = [make_bumpy_sphere(2, seed) for seed in range(self.SHAPE_COUNT)]
        batch = net.prepare(meshes, cache_directory=self.cache_directory)
        return net(torch.cat([points for points, _ in meshes]), batch)


def prepare_until_killed(cache_directory):
    """Write one entry, and kill this process when half of the second entry is written."""
    save_archive = np.savez

    def save_half(file, **arrays):
        save_archive(file, **arrays)
        if any(Path(cache_directory).glob("*.npz")):
            file.truncate(file.tell() // 2)
            psutil.Process().kill()

    np.savez = save_half
    CachedShapeDataset(cache_directory)[0]


def describe_cached_results(results):
    """Return the largest difference between `results` and the result without a cache, and the number of shapes."""
    difference = (torch.stack(results) - CachedShapeDataset(None)[0]).abs().max()
    return {"difference": float(difference), "shape_count": CachedShapeDataset.SHAPE_COUNT}


def run_cache_workers(cache_directory, start_method):
    """Kill a process that writes to `cache_directory`, and then let three workers fill it at once."""
    process = multiprocessing.get_context(start_method).Process(target=prepare_until_killed, args=(cache_directory,))
    process.start()
    process.join()
    suffixes = sorted(path.suffix for path in Path(cache_directory).iterdir())
    dataset = CachedShapeDataset(cache_directory)
    loader = torch.utils.data.DataLoader(
        dataset, batch_size=None, num_workers=3, multiprocessing_context=start_method, timeout=100
    )
    print(json.dumps(describe_cached_results(list(loader)) | {"suffixes_after_kill": suffixes}))


def run_cache_rank(cache_directory):
    """Run one rank under `torchrun`. All ranks start to fill `cache_directory` at the same time."""
    os.environ["GLOO_SOCKET_IFNAME"] = LOOPBACK_INTERFACE
    torch.distributed.init_process_group("gloo")
    torch.distributed.barrier()
    result = CachedShapeDataset(cache_directory)[0]
    results = [torch.empty_like(result) for _ in range(torch.distributed.get_world_size())]
    torch.distributed.all_gather(results, result)
    if torch.distributed.get_rank() == 0:
        print(json.dumps(describe_cached_results(results)))
    torch.distributed.destroy_process_group()


COMMANDS = {
    "loaders": run_data_loaders,
    "rank": run_rank,
    "cache_workers": run_cache_workers,
    "cache_rank": run_cache_rank,
}

if __name__ == "__main__":
    COMMANDS[sys.argv[1]](*sys.argv[2:])

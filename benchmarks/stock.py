"""The stock baseline: Flower's PyTorch tutorial, with timm's EfficientNet-B3 on precomputed crops."""

import time
from contextlib import suppress
from pathlib import Path
from statistics import fmean

import timm
import torch
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp.strategy import FedAvg
from sklearn.metrics import roc_auc_score
from torch.utils.data import DataLoader
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

from glaucofed_simulations.engines.in_process import InProcessGrid, get_site_index

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
LARGE_SITES = ("acrima", "hygd", "kim")
BATCH_SIZE = 16


def create_model():
    return timm.create_model("efficientnet_b3.ra2_in1k", pretrained=True, num_classes=2).to(DEVICE)


def create_dataset(directory: Path, *, is_training: bool, size: int):
    augmentation = [
        v2.RandomHorizontalFlip(),
        v2.RandomAffine(15, (0.06, 0.06), (0.87, 1.13)),
        v2.ColorJitter(0.2, 0.2, 0.2),
    ]
    to_tensor = [v2.ToImage(), v2.ToDtype(torch.float32, scale=True)]
    normalize = v2.Normalize(timm.data.IMAGENET_DEFAULT_MEAN, timm.data.IMAGENET_DEFAULT_STD)
    return ImageFolder(directory, v2.Compose([v2.Resize(size), *augmentation * is_training, *to_tensor, normalize]))


def create_loader(directory: Path, *, is_training: bool, size: int = 300):
    dataset = create_dataset(directory, is_training=is_training, size=size)
    if DEVICE == "cpu":
        return DataLoader(dataset, BATCH_SIZE, shuffle=is_training)
    # Forked workers start at once. Python 3.14's default would import torch again in each worker, in every epoch.
    return DataLoader(dataset, BATCH_SIZE, shuffle=is_training, num_workers=4, multiprocessing_context="fork")


def train_model(model, batches):
    optimizer = torch.optim.AdamW([parameter for parameter in model.parameters() if parameter.requires_grad], lr=3e-4)
    for images, labels in batches:
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(images.to(DEVICE)), labels.to(DEVICE)).backward()
        optimizer.step()


@torch.no_grad()
def compute_auc(model, directory: Path) -> float:
    loader = create_loader(directory, is_training=False)
    scores = torch.cat([model.eval()(images.to(DEVICE)).softmax(1)[:, 1] for images, _ in loader])
    return roc_auc_score(loader.dataset.targets, scores.cpu())


class _EarlyStopError(Exception):
    pass


def measure_time_to_auc(crop_directory: Path, target_auc: float, timeout: float) -> tuple[float, list[float]]:
    """Train one local epoch per round, on glaucofed's in-process Grid, so that the baseline has no Ray overhead."""
    start_time, site_directories = time.perf_counter(), sorted(crop_directory.iterdir())
    model, client, history = create_model(), ClientApp(), []

    def enforce_timeout(batches):
        for batch in batches:
            if time.perf_counter() - start_time > timeout:
                raise _EarlyStopError
            yield batch

    @client.train()
    def train_epoch(message, context):
        model.load_state_dict(message.content["arrays"].to_torch_state_dict())
        loader = create_loader(site_directories[get_site_index(context)] / "train", is_training=True)
        train_model(model.train(), enforce_timeout(loader))
        metrics = MetricRecord({"num-examples": len(loader.dataset)})
        return Message(RecordDict({"arrays": ArrayRecord(model.state_dict()), "metrics": metrics}), reply_to=message)

    def evaluate_round(round_number, arrays):
        if round_number:
            model.load_state_dict(arrays.to_torch_state_dict())
            history.append(fmean(compute_auc(model, crop_directory / site / "validation") for site in LARGE_SITES))
            seconds = time.perf_counter() - start_time
            print(f"  stock, round {round_number}: AUC {history[-1]:.3f} at {seconds:.0f} s", flush=True)
            if history[-1] >= target_auc:
                raise _EarlyStopError

    grid = InProcessGrid(client, len(site_directories))
    grid.send_and_receive = lambda messages, timeout: list(InProcessGrid.send_and_receive(grid, messages))
    with suppress(_EarlyStopError):
        FedAvg(fraction_evaluate=0).start(grid, ArrayRecord(model.state_dict()), 1000, evaluate_fn=evaluate_round)
    return time.perf_counter() - start_time, history

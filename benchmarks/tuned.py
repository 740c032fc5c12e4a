"""The tuned baseline: mixed precision, channels-last memory, a fused optimizer and persistent loader workers."""

import os
from pathlib import Path

import torch
from torch.utils.data import DataLoader

from benchmarks import stock


def create_loader(directory: Path, size: int, device) -> DataLoader:
    is_cuda = device.torch_device.type == "cuda"
    return DataLoader(
        stock.create_dataset(directory, is_training=True, size=size),
        stock.BATCH_SIZE,
        shuffle=True,
        drop_last=True,
        num_workers=min(12, os.cpu_count()) if is_cuda else 1,
        persistent_workers=True,
        pin_memory=is_cuda,
    )


class TunedLoop:
    """Uses the precision that glaucofed selects for the same device."""

    def __init__(self, model, device) -> None:
        self.model, self.device = model.to(memory_format=torch.channels_last), device
        parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        self.optimizer = torch.optim.AdamW(parameters, lr=3e-4, fused=True)

    def train_model(self, batches) -> None:
        with torch.backends.cudnn.flags(enabled=True, benchmark=True):
            for batch in batches:
                images, labels = (tensor.to(self.device.torch_device, non_blocking=True) for tensor in batch)
                with self.device.autocast():
                    logits = self.model(images.contiguous(memory_format=torch.channels_last))
                    loss = torch.nn.functional.cross_entropy(logits, labels)
                self.optimizer.zero_grad()
                loss.backward()
                self.optimizer.step()

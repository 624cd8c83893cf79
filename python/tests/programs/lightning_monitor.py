"""Trains with Lightning, which logs the allocator's statistics at every step."""

import csv
import tempfile
from pathlib import Path

import lightning
import torch
from lightning.pytorch.callbacks import DeviceStatsMonitor
from lightning.pytorch.loggers import CSVLogger
from reporting import digest, report, requested, start
from torch import nn
from torch.utils.data import DataLoader

PREFIX = "DeviceStatsMonitor.on_train_batch_end/"


class Autoencoder(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(1000, 700), nn.GELU(), nn.Linear(700, 1000))

    def training_step(self, batch: torch.Tensor) -> torch.Tensor:
        return nn.functional.mse_loss(self.layers(batch), batch)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters())


start()
model = Autoencoder()
with tempfile.TemporaryDirectory() as folder:
    logger = CSVLogger(folder)
    trainer = lightning.Trainer(
        accelerator="cuda",
        devices=1,
        max_epochs=1,
        logger=logger,
        log_every_n_steps=1,
        callbacks=[DeviceStatsMonitor()],
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(model, DataLoader(torch.randn(256, 1000), batch_size=64, pin_memory=True))
    rows = list(csv.DictReader(Path(logger.log_dir, "metrics.csv").read_text().splitlines()))

logged = {
    name.removeprefix(PREFIX): [float(row[name]) for row in rows if row[name]]
    for name in rows[0]
    if name.startswith(PREFIX)
}
report({"weights": digest(model.parameters()), **requested()}, logged=logged)

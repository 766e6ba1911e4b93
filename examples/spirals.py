"""Your own model, loader, optimizer and scheduler, with weight averaging: python examples/spirals.py

On two ranks: accelerate launch --config_file launch/cpu.yaml examples/spirals.py
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

import shardtune


def spirals(points: int) -> TensorDataset:
    """Three noisy arms, labelled by arm."""
    arm, radius = torch.arange(points) % 3, torch.rand(points) + 0.1
    angle = arm * 2 * torch.pi / 3 + 5 * radius + 0.3 * torch.randn(points)
    return TensorDataset(torch.stack([angle.cos(), angle.sin()], 1) * radius[:, None], arm)


def loss(model: nn.Module, batch: list[Tensor]) -> Tensor:
    return nn.functional.cross_entropy(model(batch[0]), batch[1])


def main() -> tuple[list[dict[str, Any]], float]:
    torch.manual_seed(0)  # every rank makes the same data
    train, held_out = spirals(768), spirals(300)
    model = nn.Sequential(
        nn.Linear(2, 64), nn.BatchNorm1d(64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 3)
    )
    optimizer = torch.optim.AdamW(shardtune.parameter_groups(model, learning_rate=0.02))
    trainer: shardtune.Trainer[Any] = shardtune.Trainer(
        model,
        loss,
        DataLoader(train, batch_size=32, shuffle=True),
        shardtune.TrainOptions(
            global_batch_size=2, num_train_epochs=15, swa_epoch_start=10, swa_lrs=0.01, swa_anneal=2
        ),
        eval_rows=DataLoader(held_out, batch_size=100),
        optimizer=optimizer,
        scheduler=torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=2),
        scheduler_interval="epoch",
    )
    lines = trainer.fit()  # the model now holds the average, with BatchNorm statistics to match
    points, arms = (tensor.to(trainer.device) for tensor in held_out.tensors)
    return lines, (model.eval()(points).argmax(1) == arms).float().mean().item()


if __name__ == "__main__":
    (*_, end), accuracy = main()
    print(
        f"last iterate: loss {end['eval_loss']:.4f}. average: loss {end['eval_swa_loss']:.4f}, accuracy {accuracy:.1%}"
    )

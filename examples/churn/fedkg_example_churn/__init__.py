"""Which customers will leave: a small network on the columns that all silos have."""

from torch import Tensor, nn
from torch.nn import functional

import fedkg


class Churn(fedkg.TabularTask):
    target = "left"
    shared = {
        "tenure": fedkg.Number(0, 120),
        "monthly_fee": fedkg.Number(0, 200),
        "plan": fedkg.Text(values=["basic", "family", "pro"]),
        "district": fedkg.Text(buckets=16),
    }

    def model(self, inputs: int) -> nn.Module:
        return nn.Sequential(
            nn.Linear(inputs, 16), nn.LayerNorm(16), nn.ReLU(), nn.Dropout(0.1), nn.Linear(16, 1)
        )

    def loss(self, output: Tensor, target: Tensor) -> Tensor:
        return functional.binary_cross_entropy_with_logits(output[:, 0], target, reduction="none")

"""SASRec (Kang and McAuley, ICDM 2018) with one block: causal self-attention over the places visited."""

import torch
from torch import Tensor, nn
from torch.nn import functional

WIDTH = 50
WINDOW = 50
"""How many of the latest check-ins it reads."""
_DROPOUT = 0.2


class SasRec(nn.Module):
    """A token is a place's index in the catalogue plus one. Token 0 is padding, or an unlisted place."""

    def __init__(self, places: int, seed: int = 0) -> None:
        super().__init__()
        self.places = nn.Embedding(places + 1, WIDTH, padding_idx=0)
        self.positions = nn.Embedding(WINDOW, WIDTH)
        self.attention = nn.Linear(WIDTH, 3 * WIDTH)
        self.feed_forward = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.ReLU(), nn.Linear(WIDTH, WIDTH))
        self.norms = nn.ModuleList(nn.LayerNorm(WIDTH) for _ in range(3))
        rng = torch.Generator().manual_seed(seed)
        for layer in self.modules():
            if isinstance(layer, nn.Linear | nn.Embedding):
                nn.init.normal_(layer.weight, std=0.02, generator=rng)
            if isinstance(layer, nn.Linear):
                nn.init.zeros_(layer.bias)
        with torch.no_grad():
            # Distinct places, and attention that passes them on, make it favour revisits from the start.
            self.places.weight.mul_(5)[0] = 0
            self.attention.weight[2 * WIDTH :] += 2 * torch.eye(WIDTH)

    def forward(self, tokens: Tensor, rng: torch.Generator | None = None) -> Tensor:
        """[sequences, length, WIDTH] the state after each token. Dropout applies if `rng` is given."""
        state = _dropout(self.places(tokens) * WIDTH**0.5 + self.positions.weight[: tokens.shape[1]], rng)
        query, key, value = self.attention(self.norms[0](state))[:, None].chunk(3, -1)
        state = state + functional.scaled_dot_product_attention(query, key, value, is_causal=True)[:, 0]
        state = state + _dropout(self.feed_forward(self.norms[1](state)), rng)
        output: Tensor = self.norms[2](state)
        return output

    def score(self, state: Tensor, positives: Tensor, negatives: Tensor) -> Tensor:
        """[sequences, length, 1 + negatives] logits. A sequence's positions share its negatives."""
        right = (state * self.places(positives)).sum(-1, keepdim=True)
        return torch.cat([right, state @ self.places(negatives).mT], -1)

    @torch.inference_mode()
    def next_places(self, tokens: Tensor, lengths: Tensor) -> Tensor:
        """[sequences, places] logits for what follows the first `lengths` tokens."""
        logits: Tensor = self(tokens)[torch.arange(len(tokens)), lengths - 1] @ self.places.weight[1:].T
        return logits


def _dropout(values: Tensor, rng: torch.Generator | None) -> Tensor:
    if rng is None:
        return values
    return values * torch.rand(values.shape, generator=rng).ge_(_DROPOUT).div_(1 - _DROPOUT)

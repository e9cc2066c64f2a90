"""Which team should get a support ticket: a linear head on a frozen, pretrained sentence encoder.

Only the head is trained, noised and sent. Each machine loads the encoder itself, from the model hub or from
the folder that TICKETS_ENCODER names.
"""

import os
from collections.abc import Sequence
from functools import cache

import torch
from torch import Tensor, nn
from torch.nn import functional

import fedkg

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"


@cache
def load_encoder():
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    from transformers import AutoModel, AutoTokenizer

    source = os.environ.get("TICKETS_ENCODER", ENCODER)
    # Set up once, because an agent's threads share it.
    tokenizer = AutoTokenizer.from_pretrained(source).backend_tokenizer
    tokenizer.enable_truncation(128)
    tokenizer.enable_padding()
    return tokenizer, AutoModel.from_pretrained(source, use_safetensors=True).eval()


class Tickets(fedkg.TabularTask):
    target = "team"
    objective = "multiclass"
    classes = ["billing", "delivery", "repairs"]
    shared = {"message": fedkg.Text(features=384)}

    @torch.no_grad()
    def features(self, column: str, texts: Sequence[str]) -> Tensor:
        """In a job, `texts` are one user's, so not even padding depends on another user."""
        tokenizer, encoder = load_encoder()
        tokens = tokenizer.encode_batch(list(texts))
        mask = torch.tensor([each.attention_mask for each in tokens])
        states = encoder(torch.tensor([each.ids for each in tokens]), attention_mask=mask).last_hidden_state
        # Mean pooling, scaled to the unit variance that fedkg gives to other inputs.
        return functional.layer_norm((states * mask[..., None]).sum(1), [384])

    def model(self, inputs: int) -> nn.Module:
        return nn.Linear(inputs, len(self.classes))

"""Each stored slice is a view that keeps its whole base."""

import torch
from common import cap, clock
from transformers import BertConfig, BertModel

cap(3)
bert = BertModel(BertConfig(num_hidden_layers=2)).cuda().eval()
vectors = []
with torch.no_grad():
    for _ in clock(45, 8):
        out = bert(torch.randint(0, 1000, (16, 256), device="cuda"))
        vectors.append(out.last_hidden_state[:, 0])

"""The Trainer of Transformers joins up all the logits of an evaluation on the GPU."""

import tempfile
import time

import torch
from common import cap, llama
from transformers import Trainer, TrainingArguments

cap(4)


class Texts(torch.utils.data.Dataset):
    def __init__(self, n):
        self.n = n

    def __len__(self):
        return self.n

    def __getitem__(self, i):
        time.sleep(0.02)
        ids = torch.randint(0, 1000, (128,))
        return {"input_ids": ids, "labels": ids}


def accuracy(p):
    return {"acc": float((p.predictions.argmax(-1) == p.label_ids).mean())}


n, output = 120, tempfile.TemporaryDirectory()
args = TrainingArguments(
    output.name,
    max_steps=n,
    eval_strategy="steps",
    eval_steps=n,
    per_device_train_batch_size=4,
    per_device_eval_batch_size=8,
    report_to=[],
    save_strategy="no",
    disable_tqdm=True,
)
trainer = Trainer(
    model=llama(),
    args=args,
    train_dataset=Texts(9999),
    eval_dataset=Texts(2000),
    compute_metrics=accuracy,
)
trainer.train()

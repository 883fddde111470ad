import torch


class Tower(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.a = torch.nn.Linear(2048, 2048)

    def forward(self, x):
        return torch.tanh(self.a(x))

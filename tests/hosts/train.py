"""Trains a small GPT-2 with random weights on the CPU, until it is killed.

With the argument `bfloat16`, the matrix products are oneDNN's if the CPU has that type, and otherwise MKL's.
With `timed`, each line of input gives seconds to train for, and is answered with the shares of the three phases.
"""

import sys
import time

import torch
from torch import nn

VOCABULARY, WIDTH, HEADS, LAYERS, BATCH, LENGTH = 2048, 256, 4, 2, 4, 128


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.attention = nn.MultiheadAttention(WIDTH, HEADS, batch_first=True)
        self.perceptron = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )
        self.mask = nn.Transformer.generate_square_subsequent_mask(LENGTH)

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        normal = self.norm(hidden)
        hidden = hidden + self.attention(normal, normal, normal, attn_mask=self.mask, need_weights=False)[0]
        return hidden + self.perceptron(hidden)


torch.manual_seed(0)
blocks = [Block() for _ in range(LAYERS)]
head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, VOCABULARY))
model = nn.Sequential(nn.Embedding(VOCABULARY, WIDTH), *blocks, head)
optimizer = torch.optim.AdamW(model.parameters())
tokens = torch.randint(VOCABULARY, (BATCH, LENGTH + 1))


def forward_pass() -> torch.Tensor:
    with torch.autocast("cpu", torch.bfloat16, enabled="bfloat16" in sys.argv):
        logits = model(tokens[:, :-1])
        return nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())


def backward_pass(loss: torch.Tensor) -> None:
    loss.backward()


def update() -> None:
    optimizer.step()
    optimizer.zero_grad()


def step() -> torch.Tensor:
    """Returns the CPU time of each phase."""
    times = [time.thread_time()]
    loss = forward_pass()
    times.append(time.thread_time())
    backward_pass(loss)
    times.append(time.thread_time())
    update()
    return torch.tensor([*times, time.thread_time()], dtype=torch.float64).diff()


step()
print("ready", flush=True)
while "timed" not in sys.argv:
    step()
for line in sys.stdin:
    phases = step()
    while phases.sum() < float(line):
        phases += step()
    print(*(phases / phases.sum()).tolist(), flush=True)

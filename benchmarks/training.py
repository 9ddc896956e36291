"""Forward and backward of a local loss against cross_entropy, on 2,048 x 50,257 float32 logits and 2 threads."""

import torch
from timing import best, extra_megabytes

from calibrant.torch import local_loss

torch.set_num_threads(2)
logits, targets = torch.randn(2048, 50_257, requires_grad=True), torch.randint(50_257, (2048,))
steps = {
    "ours": lambda: torch.autograd.grad(local_loss(logits, targets, "shifted-loglog"), logits),
    "torch": lambda: torch.autograd.grad(torch.nn.functional.cross_entropy(logits, targets), logits),
}
times, memory = best(**steps), {name: extra_megabytes(step) for name, step in steps.items()}
print(f"time: {times['ours'] * 1e3:.0f} ms, {times['ours'] / times['torch']:.2f}x cross_entropy's")
print(f"memory: {memory['ours']:.0f} MB, {memory['ours'] / memory['torch']:.2f}x cross_entropy's")

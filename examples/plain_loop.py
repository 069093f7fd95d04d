"""Train a small one-step drafter from a cache, in plain PyTorch.

python examples/plain_loop.py out/demo/cache
"""

import argparse

import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader

from draftcache.cache import open_cache


def drafting_rows(samples):
    """A cache is unshifted. From the taps at t and token t+1, a drafter guesses token t+2."""
    rows = []
    for sample in samples:
        wanted = sample.loss_mask[2:]
        # The verifier made its own guess at token t+2 from its state at t+1.
        taps, tokens, final = sample.taps[:-2], sample.input_ids[1:-1], sample.final[1:-1]
        rows.append((taps[wanted].float(), tokens[wanted], final[wanted].float()))
    return [torch.cat(column) for column in zip(*rows, strict=True)]


def train(location, epochs=3):
    """Returns the mean KL divergence from the verifier in each epoch."""
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    cache = open_cache(location)
    verifier = cache.verifier_weights().to(device, torch.float32)
    _, taps, width = cache[0].taps.shape
    drafter = nn.Sequential(
        nn.Linear((taps + 1) * width, 2 * width), nn.SiLU(), nn.Linear(2 * width, width)
    ).to(device)
    optimizer = torch.optim.AdamW(drafter.parameters(), lr=1e-3)
    loader = DataLoader(cache, batch_size=4, shuffle=True, collate_fn=drafting_rows)

    history = []
    for epoch in range(1, epochs + 1):
        losses = []
        for batch in loader:
            states, tokens, final = (tensor.to(device) for tensor in batch)
            inputs = torch.cat([states, verifier.embedding[tokens, None]], dim=1)
            guess = drafter(functional.rms_norm(inputs, [width]).flatten(1))
            loss = functional.kl_div(
                verifier.logits(guess).log_softmax(-1),
                verifier.logits(final).softmax(-1),
                reduction="batchmean",
            )
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        history.append(sum(losses) / len(losses))
        print(f"epoch {epoch}: KL {history[-1]:.3f}")
    return history


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cache", help="the folder that `draftcache extract` wrote")
    parser.add_argument("--epochs", type=int, default=3)
    arguments = parser.parse_args()
    train(arguments.cache, arguments.epochs)

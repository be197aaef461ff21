"""Ways to train that run layers during backward, and plain ways with the same gradients."""

import torch


def couple(layer, a, b, depth):
    for _ in range(depth):
        a, b = b, a + layer(b).tanh()
    return a, b


class Reversible(torch.autograd.Function):
    """`couple` with no saved activations: backward undoes the layers, from last to first."""

    @staticmethod
    def forward(context, layer, a, b, depth):
        context.state = layer, depth, *couple(layer, a, b, depth)
        return context.state[2].clone(), context.state[3].clone()

    @staticmethod
    def backward(context, grad_a, grad_b):
        layer, depth, a, b = context.state
        for _ in range(depth):
            with torch.enable_grad():
                added = layer(earlier := a.detach().requires_grad_()).tanh()
            added.backward(grad_b)
            a, b, grad_a, grad_b = b - added.detach(), a, grad_b, grad_a + earlier.grad
        return None, grad_a, grad_b, None


def contrastive(embeddings):
    return (embeddings @ embeddings.T).logsumexp(1).mean()


def cached_loss(embed, pieces):
    """`contrastive` by gradient caching: a hook on the loss embeds each piece once more."""
    with torch.no_grad():
        embeddings = [embed(piece) for piece in pieces]
    loss = contrastive(torch.cat([each.requires_grad_() for each in embeddings]))
    cache = torch.autograd.grad(loss, embeddings)

    @torch.enable_grad()
    def embed_again(_):
        for piece, gradient in zip(pieces, cache, strict=True):
            embed(piece).backward(gradient)

    loss = loss.detach().requires_grad_()
    loss.register_hook(embed_again)
    return loss


class Dynamics(torch.nn.Module):
    """The right side of a neural ODE."""

    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(2, 2)

    def forward(self, time, y):
        return self.layer(y).tanh()

"""The norm of each sample's share of a gradient, from the backward pass that training runs."""

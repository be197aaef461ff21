"""What recording needs to know about values: how they nest, and how they become dense tensors."""

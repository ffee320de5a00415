"""The PyTorch forward: every backend's prefill, and all of the torch backend's arithmetic."""

"""Rewrite NVIDIA apex.amp training code to torch.amp."""

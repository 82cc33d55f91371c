"""The settings and the defaults of the built-in methods. They do not import torch, so that `config` starts quickly."""

"""Tensor functions. B counts the images, K the boxes per image, R the RoIs and C the channels or classes."""

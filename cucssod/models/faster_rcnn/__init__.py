"""Faster R-CNN with a feature pyramid network (Ren et al., 2015; Lin et al., 2017)."""

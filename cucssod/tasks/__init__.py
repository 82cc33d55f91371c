"""Everything that differs between detection and segmentation, behind the `Task` interface of base.py."""

"""The methods for semantic segmentation."""

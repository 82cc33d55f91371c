"""The query-based detectors of the transformers library. Only functions import it, because it is an optional extra."""

"""Instance synthesis and detection with mutual reinforcement (Wu et al., 2019).

A base detector's proposals train a crop classifier, the post-refinement classifier (PRC), against a generator. The
detector and the PRC then label the unlabeled images, and the detector trains on. The networks, sizes and loss weights
are not taken from the paper. The PRC itself is in models/refiner.py, because inference uses it too.
"""

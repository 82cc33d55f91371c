"""Training, prediction, evaluation, pseudo-labelling and review for boxes."""

"""From a trained model to a SavedModel: folding, decoding, the anytime cascade and publishing."""

"""From a trained model to a SavedModel: its signatures, in-graph decoding and publishing."""

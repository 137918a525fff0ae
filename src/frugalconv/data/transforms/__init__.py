"""Transforms of decoded samples: normalization, augmentation and super-resolution degradation."""

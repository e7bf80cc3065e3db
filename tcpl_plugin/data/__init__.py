"""Reading domains, views and augmentation, the feature cache."""

"""Patient folds, ridge Cox models and their evaluation."""

"""Loss functions and advantage estimators."""

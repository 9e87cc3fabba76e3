"""Support selection: the user's specification, the pilot estimates, and the resulting regularization."""

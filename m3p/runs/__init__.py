"""What a run stores, and finding a model by the name that a user gives it."""

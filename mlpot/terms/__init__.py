"""Physical terms that add to any potential."""

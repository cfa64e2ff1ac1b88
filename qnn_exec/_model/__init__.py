"""What a model is, with no backend involved."""

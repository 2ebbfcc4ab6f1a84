"""What the five models share. Nothing here imports a model."""

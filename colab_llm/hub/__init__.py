"""Finding a model, planning its memory and downloading it."""

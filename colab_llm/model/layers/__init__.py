"""What we put in place of transformers' own modules."""

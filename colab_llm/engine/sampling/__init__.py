"""From logits to tokens: penalties, grammars, filters and the draw."""

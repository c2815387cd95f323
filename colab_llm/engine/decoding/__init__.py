"""Ways of decoding that few requests ask for: beam search and DoLa."""

"""One module for each API. A dialect translates to a Request and from Events, and no more."""

"""One interface to objects, whichever cluster holds them."""

"""Other schedulers' configuration as our objects. Bytes go in; objects and notes come out."""

"""One file a method. `lookup` finds them by name; `base` is what they share."""

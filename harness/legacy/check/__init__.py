"""`--check`: what in a source tree would not work, found without running it."""

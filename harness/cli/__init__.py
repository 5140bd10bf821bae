"""Defines flags, and parses command lines and flagfiles as absl, argparse and TF1 programs did."""

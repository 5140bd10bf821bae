"""Defines flags, and parses command lines and flagfiles as the original programs did."""

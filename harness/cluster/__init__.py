"""Ranks: who launched them, how they communicate, and what happens when one is lost."""

"""Runs torch code on the CPU under the rules of another device."""

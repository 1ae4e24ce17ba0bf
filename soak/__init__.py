"""Attaches to jobs again and again, with faults, and checks that they are unharmed."""

"""Starts jobs and systrace, and reads what they and torch.profiler write."""

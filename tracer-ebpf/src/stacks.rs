//! Reads the Python stack of a thread that the CPU clock has interrupted.

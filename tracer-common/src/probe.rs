//! What the eBPF programs and the collector agree on.

//! What the sidecar and the collector agree on.

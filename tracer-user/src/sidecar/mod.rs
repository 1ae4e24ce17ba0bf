//! The collector's end of the sidecar.

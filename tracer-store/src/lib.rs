//! The trace format: the events of a capture, their join, and the Parquet writer.

pub mod event;
pub mod names;

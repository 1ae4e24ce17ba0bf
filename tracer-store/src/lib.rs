//! The trace format: the events of a capture, their join, and the Parquet writer.

mod error;
pub mod event;
pub mod manifest;
pub mod names;
mod publish;
pub mod schema;

pub use error::Error;
pub use manifest::Manifest;
pub use schema::Table;

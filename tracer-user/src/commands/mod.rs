//! The subcommands, each with its options.

pub mod diff;
pub mod doctor;
pub mod exit;
pub mod export;
pub mod import;
mod input;
pub mod manual;
mod new_file;
pub mod record;
pub mod report;
mod shell;
pub mod sql;
pub mod sudo;
mod sweeper;
pub mod top;
mod units;
pub mod upload;

//! The report's tables. The page shows all their columns, and the text some.

mod code;
mod path;
mod ranks;
mod roofline;
mod serving;
mod system;
mod table;
mod work;

pub(crate) use self::table::{Cell, Column, Table};

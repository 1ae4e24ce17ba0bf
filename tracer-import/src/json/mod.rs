//! A reader for the JSON that profilers write, which is huge and not always valid.
//!
//! Values are slices of the input, and are decoded only if something asks for them.

mod cursor;
mod document;
mod event;
mod feed;
mod scanner;
mod value;

pub use self::cursor::Cursor;
pub use self::document::{Visitor, read};
pub use self::event::{Args, Event};
pub use self::value::{Nanos, Value, triple};

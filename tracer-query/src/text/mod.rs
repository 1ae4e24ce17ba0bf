//! Names and figures from a trace, as text that is safe and fits a terminal.

mod escape;
mod kernel_names;
pub mod table;
mod units;
mod width;

pub use self::escape::{printable, shell_quoted, shell_word, write_inert_json};
pub use self::kernel_names::{identifiers, shorten};
pub use self::units::{count, duration, metric, percent, rank_list, ratio, share};
pub use self::width::{PAGE_COLUMNS, elide, paragraph};

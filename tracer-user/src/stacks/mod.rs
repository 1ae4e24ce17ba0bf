use std::sync::Arc;

use crate::capture::{Ledger, Monitor};
use crate::job::Job;

pub fn monitor(_job: &Arc<Job>, _ledger: &mut Ledger) -> Option<Box<dyn Monitor>> {
    None
}

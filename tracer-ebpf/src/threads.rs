//! Follows the job's threads through the scheduler.

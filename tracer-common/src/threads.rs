//! What the scheduler programs and the collector share.

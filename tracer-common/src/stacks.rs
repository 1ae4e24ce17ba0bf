//! What the stack sampler and the collector share.

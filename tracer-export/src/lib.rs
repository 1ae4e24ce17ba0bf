//! Timelines and flame graphs for other viewers.

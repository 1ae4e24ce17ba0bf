//! Tests of tracer-query, tracer-report and tracer-export through their public interfaces. They
//! share one binary, as linking DataFusion is slow.

mod advice;
mod analyses;
mod breakdowns;
mod chrome;
mod diff;
mod export;
mod fixture;
mod formats;
mod graphs;
mod growing;
mod machine;
mod passes;
mod path;
mod roofline;
mod serving;
mod sql;
mod summary;
mod views;

//! memprof turns what its BPF programs send into a recording, and recordings into reports.
//!
//! Data flows one way:
//!
//! ```text
//! kernel -> bpf, procfs -> capture (process, unwind, symbols, runtimes) -> model -> store -> analysis -> render -> push
//! ```
#![cfg_attr(not(test), warn(unused_crate_dependencies))]

pub mod agent;
pub mod analysis;
pub mod bpf;
pub mod capture;
pub mod cli;
pub mod experiment;
pub mod gate;
pub mod model;
pub mod process;
pub mod procfs;
pub mod push;
pub mod render;
pub mod runtimes;
mod spelling;
pub mod store;
pub mod symbols;
#[expect(unsafe_code, reason = "the one gateway to system calls that no crate wraps")]
pub mod sys;
pub mod unwind;

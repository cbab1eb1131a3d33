//! System calls, perf events, spawning and privileges. All `unsafe` code is here.

pub mod blocks;
pub mod bpf;
pub mod clock;
pub mod errand;
pub mod launch;
pub mod memory;
pub mod output;
pub mod perf;
pub mod privileges;
pub mod readiness;
pub mod run;
pub mod socket;
pub mod target_file;
pub mod trusted_path;

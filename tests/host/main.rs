//! Tests that need compilers or Debian's own programs.

mod agent;
mod debian;
mod debug_files;
mod gate;
mod go;
mod java;
mod memory;
mod page;
mod perf_maps;
mod pprof;
mod push;
mod python;
mod readers;
mod runtimes;
mod toolchains;
mod traces;

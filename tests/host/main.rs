//! Tests that need compilers or Debian's own programs.

mod agent;
mod debian;
mod debug_files;
mod faults;
mod gate;
mod go;
mod hostile;
mod java;
mod manual;
mod memory;
mod page;
mod perf_maps;
mod pprof;
mod push;
mod python;
mod readers;
mod runtimes;
mod sleepers;
mod stored;
mod toolchains;
mod traces;

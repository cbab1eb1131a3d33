//! Tests that need compilers or Debian's own programs.

mod debian;
mod debug_files;
mod go;
mod java;
mod memory;
mod perf_maps;
mod python;
mod runtimes;
mod toolchains;

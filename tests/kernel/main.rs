//! Known answers on the real kernel. These need only busybox and the workloads, so they run in every VM too.

mod bad_input;
mod cpu;
mod experiments;
mod files;
mod heap;
mod off_cpu;
mod owners;
mod pages;
mod privileges;
mod processes;
mod report;
mod stacks;
mod targets;

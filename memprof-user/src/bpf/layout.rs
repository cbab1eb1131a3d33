//! Where the fields that the BPF programs read lie in the running kernel.

use std::path::Path;

use anyhow::{Context, Result};
use memprof_common::Layout;

use super::btf::Btf;

/// Registers are in the order of the architecture's `pt_regs`, which is part of its ABI.
#[cfg(target_arch = "x86_64")]
mod arch {
    pub const THREAD_POINTER: &str = "thread.fsbase";
    pub const REGISTERS: u32 = 21;
    pub const SP: u32 = 19;
    pub const IP: u32 = 16;
    pub const FP: u32 = 4;
    pub const ARGUMENT: u32 = 14;
    pub const RED_ZONE: u32 = 128;
    /// The table starts at a whole gibibyte, and has 64 bytes for each 4 KiB.
    pub const PAGE_TABLE_ALIGNMENT: u64 = 64 << 30;
}

#[cfg(target_arch = "aarch64")]
mod arch {
    pub const THREAD_POINTER: &str = "thread.uw.tp_value";
    pub const REGISTERS: u32 = 34;
    pub const SP: u32 = 31;
    pub const IP: u32 = 32;
    pub const FP: u32 = 29;
    pub const ARGUMENT: u32 = 0;
    pub const RED_ZONE: u32 = 0;
    /// The table starts with the start of memory, rounded down to this or to twice as much.
    pub const PAGE_TABLE_ALIGNMENT: u64 = 512 << 20;
}

/// The bytes of memory to whose entries the start of the kernel's table of all pages is aligned.
pub const PAGE_TABLE_ALIGNMENT: u64 = arch::PAGE_TABLE_ALIGNMENT;

pub fn read(path: &Path) -> Result<Layout> {
    // Reading takes a system call for every page, but only Linux 6.16 and later can map it.
    match blazesym::Mmap::builder().open(path) {
        Ok(mapped) => from_btf(&mapped),
        Err(_) => from_btf(&std::fs::read(path)?),
    }
}

fn from_btf(bytes: &[u8]) -> Result<Layout> {
    let btf = Btf::parse(bytes)?;
    let bits =
        |structure, path| btf.bit_offset(structure, path).with_context(|| format!("it has no {structure}.{path}"));
    let offset = |structure, path| bits(structure, path).map(|bits| bits / 8);
    let task = |path| offset("task_struct", path);
    let in_execve = bits("task_struct", "in_execve")?;
    Ok(Layout {
        task_state: task("__state")?,
        task_flags: task("flags")?,
        task_pid: task("pid")?,
        task_tgid: task("tgid")?,
        task_mm: task("mm")?,
        task_group_leader: task("group_leader")?,
        task_thread_pid: task("thread_pid")?,
        task_start_time: task("start_time")?,
        task_start_boottime: task("start_boottime")?,
        task_stack: task("stack")?,
        task_signal: task("signal")?,
        signal_live: offset("signal_struct", "live")?,
        task_comm: task("comm")?,
        task_fs: task("fs")?,
        fs_root: offset("fs_struct", "root")?,
        task_in_execve: in_execve / 8,
        task_in_execve_mask: 1 << (in_execve % 8),
        task_runtime: task("se.sum_exec_runtime")?,
        task_run_delay: task("sched_info.run_delay").unwrap_or(0),
        task_thread_pointer: task(arch::THREAD_POINTER)?,
        mm_start_stack: offset("mm_struct", "start_stack")?,
        mm_start_code: offset("mm_struct", "start_code")?,
        mm_end_code: offset("mm_struct", "end_code")?,
        pid_level: offset("pid", "level")?,
        pid_numbers: offset("pid", "numbers")?,
        pid_namespace_inum: offset("pid_namespace", "ns.inum")?,
        regs_size: arch::REGISTERS * 8,
        regs_sp: arch::SP * 8,
        regs_ip: arch::IP * 8,
        regs_fp: arch::FP * 8,
        regs_argument: arch::ARGUMENT * 8,
        page_struct_size: btf.size_of("page").context("it has no struct page")?,
        page_mapping: offset("page", "mapping")?,
        red_zone: arch::RED_ZONE,
    })
}

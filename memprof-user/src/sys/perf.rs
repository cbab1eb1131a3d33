//! Per-CPU perf events: counters that overflow into a BPF program, and the side band that tells of
//! forks, execs and mappings.

use std::ffi::OsStr;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use perf_event::data::Record;
use perf_event::events::Software;
use perf_event::{Builder, Clock, SampleFlag, Sampler};

pub const TYPE_HARDWARE: u32 = 0;
pub const TYPE_SOFTWARE: u32 = 1;
pub const TYPE_CACHE: u32 = 3;
pub const TYPE_RAW: u32 = 4;

/// An event, as `perf_event_attr` names it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Selector {
    pub kind: u32,
    pub config: u64,
}

pub const CPU_CLOCK: Selector = Selector { kind: TYPE_SOFTWARE, config: 0 };

pub struct Counter(perf_event::Counter);

fn on_cpu(cpu: u32) -> Builder<'static> {
    let mut builder = Builder::new(Software::DUMMY);
    builder.any_pid().one_cpu(cpu as usize).exclude_kernel(false).exclude_hv(false);
    builder
}

/// How long a counter has been enabled, and how long it has been on the hardware.
fn times(counter: &mut perf_event::Counter) -> (u64, u64) {
    counter.read_count_and_time().map_or((0, 0), |reading| (reading.time_enabled, reading.time_running))
}

impl Counter {
    /// Opens a disabled counter that overflows about `frequency_hz` times a second.
    pub fn open(selector: Selector, cpu: u32, frequency_hz: u64) -> io::Result<Self> {
        let mut builder = on_cpu(cpu);
        (builder.attrs_mut().type_, builder.attrs_mut().config) = (selector.kind, selector.config);
        if selector == CPU_CLOCK {
            builder.sample_period(1_000_000_000 / frequency_hz).exclude_idle(true);
        } else {
            builder.sample_frequency(frequency_hz);
        }
        builder.build().map(Self)
    }

    pub fn enable(&mut self) -> io::Result<()> {
        self.0.enable()
    }

    pub fn disable(&mut self) -> io::Result<()> {
        self.0.disable()
    }

    pub fn enabled_and_running_ns(&mut self) -> (u64, u64) {
        times(&mut self.0)
    }
}

impl AsRawFd for Counter {
    fn as_raw_fd(&self) -> RawFd {
        self.0.as_raw_fd()
    }
}

/// An executable mapping.
#[derive(Clone, Debug, PartialEq)]
pub struct Mapped {
    pub start: u64,
    pub end: u64,
    pub file_offset: u64,
    pub device: u64,
    /// 0 if no file is behind it.
    pub inode: u64,
    pub path: PathBuf,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Change {
    Fork {
        pid: u32,
        parent: u32,
    },
    Exec {
        pid: u32,
    },
    Map {
        pid: u32,
        mapped: Mapped,
    },
    /// The process's first thread has exited. Others may run on.
    Exit {
        pid: u32,
    },
    Cgroup {
        id: u64,
        path: PathBuf,
    },
    Lost {
        records: u64,
    },
}

/// One CPU's side band.
pub struct SideBand {
    sampler: Sampler,
    enabled_ns: u64,
}

/// A side band that has no buffer yet.
pub struct Unmapped(perf_event::Counter);

impl Unmapped {
    /// Fails if the buffer would pass the limit on locked memory.
    pub fn start(self, buffer_bytes: usize) -> io::Result<SideBand> {
        let mut sampler = self.0.sampled(buffer_bytes)?;
        sampler.enable()?;
        Ok(SideBand { sampler, enabled_ns: 0 })
    }
}

impl SideBand {
    /// Its descriptor becomes readable with every `wake_bytes` of records.
    pub fn open(cpu: u32, wake_bytes: u32) -> io::Result<Unmapped> {
        let mut builder = on_cpu(cpu);
        builder.mmap(true).mmap2(true).comm(true).comm_exec(true).task(true).cgroup(true);
        builder.sample(SampleFlag::TIME).sample_id_all(true).clockid(Clock::new(libc::CLOCK_MONOTONIC));
        builder.wakeup_watermark(wake_bytes as usize).build().map(Unmapped)
    }

    /// Whether it has stopped since the last call, as it does for good when its CPU goes offline.
    pub fn has_stopped(&mut self) -> bool {
        let (enabled_ns, _) = times(self.sampler.as_counter_mut());
        std::mem::replace(&mut self.enabled_ns, enabled_ns) == enabled_ns
    }

    /// Appends the waiting changes, each with its time on the monotonic clock.
    pub fn drain(&mut self, changes: &mut Vec<(u64, Change)>) {
        const MISC_COMM_EXEC: u16 = 1 << 13;
        let path = |bytes: &[u8]| PathBuf::from(OsStr::from_bytes(bytes));
        while let Some(record) = self.sampler.next_record() {
            let change = match record.parse_record() {
                Ok(Record::Fork(task)) if task.pid == task.tid => Change::Fork { pid: task.pid, parent: task.ppid },
                Ok(Record::Exit(task)) if task.pid == task.tid => Change::Exit { pid: task.pid },
                Ok(Record::Comm(comm)) if record.misc() & MISC_COMM_EXEC != 0 => Change::Exec { pid: comm.pid },
                Ok(Record::Mmap2(map)) => Change::Map {
                    pid: map.pid,
                    mapped: Mapped {
                        start: map.addr,
                        end: map.addr.saturating_add(map.len),
                        file_offset: map.pgoff,
                        device: rustix::fs::makedev(map.maj().unwrap_or(0), map.min().unwrap_or(0)),
                        inode: map.ino().unwrap_or(0),
                        path: path(&map.filename),
                    },
                },
                Ok(Record::CGroup(cgroup)) => Change::Cgroup { id: cgroup.id, path: path(&cgroup.path) },
                Ok(Record::Lost(lost)) => Change::Lost { records: lost.lost },
                _ => continue,
            };
            // The time is the only field asked for, so it ends every record.
            if let Some(&time) = record.to_contiguous().last_chunk() {
                changes.push((u64::from_ne_bytes(time), change));
            }
        }
    }
}

impl AsFd for SideBand {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the sampler owns the descriptor, and lives as long as the borrow.
        unsafe { BorrowedFd::borrow_raw(self.sampler.as_raw_fd()) }
    }
}

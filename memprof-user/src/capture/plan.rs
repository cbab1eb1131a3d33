//! Turns what the user asked for into the BPF programs' settings and sizes.

use anyhow::{Context, Result};
use memprof_common::{MAX_RINGS, Settings, slot, user_stack, widening};

use super::events::{needs_heap, needs_owners};
use super::{Frames, Options, Unwind};
use crate::bpf::{Plan, layout};
use crate::procfs::System;
use crate::sys::{clock, launch};

const DEFAULT_PAGE_INTERVAL: u64 = 256 << 10;
/// What is held goes by the stacks of allocations alone, so the agent spends less on those of frees.
const ALWAYS_ON_FREE_INTERVAL: u64 = 1 << 20;
/// At this interval stacks are rare on any machine.
pub const COARSE_INTERVAL: u64 = 1 << 30;
const CPUS_PER_RING: usize = 4;
/// A ring holds this long a stretch of typical samples, for when memprof waits for a CPU or a disk.
const RING_SLACK_MS: u64 = 60;
const TYPICAL_SAMPLE_BYTES: u64 = 32 << 10;
/// What one tracepoint's sampler settles at when it is busy.
const TRACEPOINT_SAMPLES_PER_SECOND: u64 = 250;
/// The same in the agent, where each site has a quota.
const ALWAYS_ON_SAMPLES_PER_SECOND: u64 = 10;
const MIN_RING_BYTES: u64 = 2 << 20;
const MAX_RING_BYTES: u64 = 32 << 20;

pub fn plan(options: &Options, system: &System) -> Result<Plan> {
    let has = |slot| options.has(slot);
    let may_read_user = !system.release().user_reads_can_hang();
    let user_stack = match (options.frames, options.unwind) {
        (Frames::Kernel, _) => user_stack::NONE,
        (_, Unwind::Auto) if may_read_user => user_stack::COPY,
        _ => user_stack::FRAME_POINTERS,
    };
    let perf_events = options.events.iter().filter(|spec| spec.selector.is_some()).count() as u64;
    let (follows_pages, heap) = (needs_owners(&options.events), needs_heap(&options.events));
    let page_alloc = has(slot::PAGE_ALLOC) || follows_pages;
    let traced = [page_alloc, has(slot::PAGE_FREE), has(slot::OFF_CPU), heap].into_iter().map(u64::from).sum::<u64>();
    let frames = follows_pages
        .then(|| system.page_frames().context("cannot read /proc/zoneinfo. Leave page-live and page-peak out of -e"));
    let (spanned, present) = frames.transpose()?.unwrap_or_default();
    let page_size = rustix::param::page_size() as u64;
    let alignment = layout::PAGE_TABLE_ALIGNMENT / page_size;
    // An interval that was asked for never widens, so expect as many stacks as a CPU can take.
    let is_fine = options.page_interval.or(options.heap_interval).is_some_and(|bytes| bytes < COARSE_INTERVAL);
    let traced_rate = match () {
        () if options.is_continuous => ALWAYS_ON_SAMPLES_PER_SECOND,
        () if is_fine => 20_000,
        () => TRACEPOINT_SAMPLES_PER_SECOND,
    };
    let (rings, ring_bytes) =
        rings(system.online_cpus().len(), perf_events * options.frequency_hz + traced * traced_rate);
    // Each waking costs the agent as much as dozens of samples, since it finds the CPU's caches cold.
    let (ring_bytes, wake_bytes) =
        if options.is_continuous && rings <= 2 { (2 * ring_bytes, ring_bytes) } else { (ring_bytes, ring_bytes / 4) };
    let free_interval = if options.is_continuous { ALWAYS_ON_FREE_INTERVAL } else { DEFAULT_PAGE_INTERVAL };
    let settings = Settings {
        cpu_period_ns: 1_000_000_000 / options.frequency_hz,
        page_intervals: options.page_interval.map_or([DEFAULT_PAGE_INTERVAL, free_interval], |interval| [interval; 2]),
        page_size,
        wake_bytes,
        crowded_bytes: ring_bytes / 8 * 5,
        page_widening: match options.page_interval {
            _ if options.is_continuous => widening::BY_SITE,
            Some(_) => widening::NEVER,
            None => widening::BY_CPU,
        },
        scope: options.target.scope(),
        launcher_tid: launch::own_tid(),
        pid_namespace: system.own_pid_namespace().unwrap_or(0),
        user_stack,
        kernel_stack: (options.frames != Frames::User).into(),
        may_read_user: may_read_user.into(),
        ring_mask: rings - 1,
        follows_pages: follows_pages.into(),
        page_words: page_words(spanned, present),
        page_table_alignment: alignment as u32,
        page_table_reach: spanned.min(2 * present).div_ceil(alignment) as u32,
        samples_frees: has(slot::PAGE_FREE).into(),
        reports_lives: (follows_pages || heap).into(),
        introduces: options.is_continuous.into(),
        logs: log::log_enabled!(log::Level::Warn).into(),
        layout: layout::read(&system.btf_path())
            .context("cannot use this kernel's BTF; please report it with `uname -a`")?,
    };
    Ok(Plan {
        settings,
        ring_bytes: ring_bytes as u32,
        perf_events: perf_events > 0,
        page_alloc,
        page_free: has(slot::PAGE_FREE) || follows_pages,
        heap,
        off_cpu: has(slot::OFF_CPU),
    })
}

/// The kernel stops an event for the rest of a tick once it has used up that tick's share of the maximum
/// rate, and the time until the next goes unseen. So stay two samples a tick below it.
pub fn max_frequency_hz(system: &System) -> u64 {
    let max = system.sysctl_number("kernel.perf_event_max_sample_rate").map_or(u64::MAX, |hz| hz.max(1) as u64);
    let ticks = clock::ticks_per_second();
    max.saturating_sub(2 * ticks).max(max.min(ticks - 1))
}

/// One bit for each page frame. With holes many times the size of the memory, distant pages have to share.
fn page_words(spanned: u64, present: u64) -> u32 {
    (spanned.min(present * 8).div_ceil(64) + 1).next_power_of_two() as u32
}

/// How many rings, of how many bytes each. Both are powers of two.
fn rings(cpus: usize, samples_per_cpu_second: u64) -> (u32, u64) {
    let rings = (cpus.div_ceil(CPUS_PER_RING) as u32).next_power_of_two().min(MAX_RINGS);
    let bytes =
        cpus.div_ceil(rings as usize) as u64 * samples_per_cpu_second * TYPICAL_SAMPLE_BYTES * RING_SLACK_MS / 1000;
    (rings, bytes.next_power_of_two().clamp(MIN_RING_BYTES, MAX_RING_BYTES))
}

#[cfg(test)]
mod tests {
    use super::{page_words, rings};

    #[test]
    fn the_tables_of_a_large_machine_stay_small() {
        const PAGES: u64 = (1 << 40) / 4096;
        let bytes = |spanned, present| u64::from(page_words(spanned, present)) * 8;
        let (count, each) = rings(192, 19 + 2 * super::TRACEPOINT_SAMPLES_PER_SECOND);
        assert!(bytes(PAGES + (1 << 20), PAGES) <= 64 << 20);
        assert!(bytes(PAGES * 1000, PAGES) + u64::from(count) * each < (1 << 40) / 1000);
        let (count, each) = rings(192, 19 + 2 * super::ALWAYS_ON_SAMPLES_PER_SECOND);
        assert!(u64::from(count) * each <= 16 << 20);
        assert!(bytes(1 << 20, 1 << 18) < (1 << 30) / 1000);
    }

    #[test]
    fn rings_grow_with_the_machine_up_to_a_bound() {
        assert_eq!(rings(2, 499), (1, 2 << 20));
        assert_eq!(rings(16, 999), (4, 8 << 20));
        assert_eq!(rings(192, 19), (8, 2 << 20));
        assert_eq!(rings(192, 10_000), (8, 32 << 20));
    }
}

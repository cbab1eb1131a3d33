//! The maps that programs share, and the way out to user space. User space sizes those of one entry.

use core::ffi::c_void;

use aya_ebpf::bindings::{BPF_RB_AVAIL_DATA, BPF_RB_FORCE_WAKEUP, BPF_RB_NO_WAKEUP};
use aya_ebpf::helpers::generated as helper;
use aya_ebpf::macros::map;
use aya_ebpf::maps::{Array, HashMap, LruHashMap, PerCpuArray, RingBuf};
use memprof_common::{Block, Count, Loss, Notice, Process, Runtime, signal, slot};

use crate::kernel::{add, now_ns, setting};

/// The target's processes, by their ids in the initial PID namespace.
#[map]
pub static PROCESSES: HashMap<u32, Process> = HashMap::with_max_entries(1, 0);

/// The target's threads that have blocked, by their ids in the initial PID namespace.
#[map]
pub static BLOCKS: HashMap<u32, Block> = HashMap::with_max_entries(1, 0);

/// The processes that run Python or Go, by their ids in memprof's PID namespace. User space enters them.
#[map]
pub static RUNTIMES: HashMap<u32, Runtime> = HashMap::with_max_entries(4096, 0);

/// By thread, the page-aligned addresses inside one large frame, which need no copying. User space enters them.
#[map]
pub static GAPS: HashMap<u32, [u64; 2]> = HashMap::with_max_entries(1024, 0);

/// How many programs take stacks. Each has its own scratch space, since one can interrupt another.
pub const PROGRAMS: u32 = 6;

#[map]
pub static SIGNALS: Array<u64> = Array::with_max_entries(signal::COUNT, 0);

#[map]
static LOSSES: Array<Count> = Array::with_max_entries(slot::COUNT * Loss::IN_KERNEL.len() as u32, 0);

/// Borrows a map's value for the rest of the program's run.
pub trait Entry<K, V> {
    fn pointer(&self, key: K) -> Option<*mut V>;

    #[inline(always)]
    fn entry(&self, key: K) -> Option<&'static mut V> {
        // SAFETY: every map is preallocated, so a value stays valid memory, and holds only integers,
        // so a write from another CPU can make it stale but not invalid.
        self.pointer(key).map(|value| unsafe { &mut *value })
    }
}

impl<K, V> Entry<K, V> for HashMap<K, V> {
    #[inline(always)]
    fn pointer(&self, key: K) -> Option<*mut V> {
        self.get_ptr_mut(key)
    }
}

impl<K, V> Entry<K, V> for LruHashMap<K, V> {
    #[inline(always)]
    fn pointer(&self, key: K) -> Option<*mut V> {
        self.get_ptr_mut(key)
    }
}

impl<V> Entry<u32, V> for Array<V> {
    #[inline(always)]
    fn pointer(&self, index: u32) -> Option<*mut V> {
        self.get_ptr_mut(index)
    }
}

impl<V> Entry<u32, V> for PerCpuArray<V> {
    #[inline(always)]
    fn pointer(&self, index: u32) -> Option<*mut V> {
        self.get_ptr_mut(index)
    }
}

#[inline(always)]
pub fn read_signal(index: u32) -> u64 {
    SIGNALS.entry(index).map_or(0, |value| *value)
}

#[inline(never)]
pub fn count_loss(loss: Loss, slot: u32, value: u64) {
    if let Some(count) = LOSSES.entry(loss.index(slot)) {
        add(&mut count.samples, 1);
        add(&mut count.value, value);
    }
}

// Separate maps, since each write to a map of maps waits out an RCU grace period at start-up.
macro_rules! rings {
    ($($index:literal $name:ident)*) => {
        $(#[map] static $name: RingBuf = RingBuf::with_byte_size(4096, 0);)*

        /// The ring that this CPU writes to.
        #[inline(always)]
        pub fn ring() -> Ring {
            // SAFETY: the helper has no preconditions.
            let index = unsafe { helper::bpf_get_smp_processor_id() } & setting!(ring_mask);
            // Each comparison reloads the index, or LLVM makes a table of addresses, which no loader relocates.
            $(if crate::kernel::load(&index) == $index {
                return Ring((&raw const $name).cast_mut().cast());
            })*
            Ring((&raw const RING0).cast_mut().cast())
        }
    };
}
rings!(0 RING0 1 RING1 2 RING2 3 RING3 4 RING4 5 RING5 6 RING6 7 RING7);

#[derive(Clone, Copy)]
pub struct Ring(*mut c_void);

impl Ring {
    #[inline(always)]
    pub fn filled_bytes(self) -> u64 {
        // SAFETY: this is a ring.
        unsafe { helper::bpf_ringbuf_query(self.0, BPF_RB_AVAIL_DATA.into()) }
    }

    /// Wakes user space only once enough has piled up. Until then its timer will do.
    #[inline(always)]
    pub fn wake_flags(self) -> u64 {
        if self.filled_bytes() >= setting!(wake_bytes) { BPF_RB_FORCE_WAKEUP.into() } else { BPF_RB_NO_WAKEUP.into() }
    }

    /// Reserves room for a `T`, which must then be submitted.
    #[inline(always)]
    pub fn reserve<T>(self) -> *mut T {
        // SAFETY: this is a ring.
        let reserve = || unsafe { helper::bpf_ringbuf_reserve(self.0, size_of::<T>() as u64, 0) };
        // In an NMI a reservation also fails when another CPU holds the ring's lock, which is brief.
        let first = reserve();
        if first.is_null() { reserve().cast() } else { first.cast() }
    }
}

/// Sends a record, and says whether there was room.
#[inline(always)]
pub fn send<T>(record: &T) -> bool {
    send_bytes((&raw const *record).cast(), size_of::<T>())
}

#[inline(never)]
pub fn send_bytes(data: *const c_void, size: usize) -> bool {
    let ring = ring();
    // SAFETY: the helper only reads, and the verifier checks that the bytes are there.
    unsafe { helper::bpf_ringbuf_output(ring.0, data.cast_mut(), size as u64, ring.wake_flags()) == 0 }
}

/// Has user space look at a new program while that still runs, for its runtime, its root and its files.
/// Says whether it did, which it does not within `pause_ns` of the time in `signal`.
#[inline(never)]
pub fn introduce(signal: u32, pause_ns: u64) -> bool {
    let (now_ns, mut byte) = (now_ns(), 0u8);
    let Some(last_ns) = SIGNALS.entry(signal).filter(|last_ns| **last_ns + pause_ns < now_ns) else {
        return false;
    };
    *last_ns = now_ns;
    // SAFETY: the helper only reads the byte, which is too short to be taken for a record.
    unsafe { helper::bpf_ringbuf_output(ring().0, (&raw mut byte).cast(), 1, BPF_RB_FORCE_WAKEUP.into()) };
    true
}

/// Sends a notice, and says whether there was room.
#[inline(never)]
pub fn notify(kind: u32, process: Option<&Process>, first: u64, second: u64) -> bool {
    let (pid, process_start_ns) = process.map_or((0, 0), |process| (process.pid, process.start_ns));
    let sent = send(&Notice { kind, pid, process_start_ns, time_ns: now_ns(), first, second });
    if !sent {
        count_loss(Loss::RingFull, slot::CPU, 0);
    }
    sent
}

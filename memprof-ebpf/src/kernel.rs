//! The settings, and safe reads of the running kernel's structures at the offsets that they give.

use core::mem::MaybeUninit;

use aya_ebpf::bindings::task_struct;
use aya_ebpf::helpers::generated as helper;
use memprof_common::{Dice, Memory, Settings, mix};

#[unsafe(no_mangle)]
// SAFETY: `Settings` is plain integers.
pub static SETTINGS: Settings = unsafe { core::mem::zeroed() };

/// Reads one field of the settings.
macro_rules! setting {
    ($($field:ident).+) => {
        $crate::kernel::load(&$crate::kernel::SETTINGS.$($field).+)
    };
}
pub(crate) use setting;

/// Reads a value that the compiler must not assume it knows.
#[inline(always)]
pub fn load<T: Copy>(place: &T) -> T {
    // SAFETY: a reference is valid to read.
    unsafe { core::ptr::read_volatile(place) }
}

/// Adds to a counter that other CPUs add to as well.
#[inline(always)]
pub fn add(counter: &mut u64, amount: u64) {
    // SAFETY: a reference is valid and aligned. The target has no `AtomicU64::fetch_add`.
    #[cfg(target_arch = "bpf")]
    unsafe {
        core::intrinsics::atomic_xadd::<u64, u64, { core::intrinsics::AtomicOrdering::Relaxed }>(counter, amount);
    }
    #[cfg(not(target_arch = "bpf"))]
    {
        *counter += amount;
    }
}

/// Reads integers from kernel memory. A bad address reads as zeros.
#[inline(always)]
pub fn read<T: Copy>(base: u64, offset: u32) -> T {
    let mut value = MaybeUninit::<T>::uninit();
    // SAFETY: the helper fills the whole value, with zeros if it fails, and callers read only integers.
    unsafe {
        helper::bpf_probe_read_kernel(
            value.as_mut_ptr().cast(),
            size_of::<T>() as u32,
            (base + u64::from(offset)) as _,
        );
        value.assume_init()
    }
}

/// Reads the current process's memory into `place`. Returns 1, and leaves zeros, if the page is not there.
#[inline(always)]
pub fn read_user<T>(place: &mut T, address: u64) -> u64 {
    // SAFETY: the helper writes exactly the bytes of `place`, and callers read only integers.
    let result = unsafe { helper::bpf_probe_read_user((&raw mut *place).cast(), size_of::<T>() as u32, address as _) };
    // The sign bit, since a branch would double the paths that the verifier has to follow.
    result as u64 >> 63
}

/// The current process's memory.
pub struct UserMemory;

impl Memory for UserMemory {
    #[inline(always)]
    fn read(&self, place: &mut [u8], address: u64) {
        // SAFETY: the helper writes exactly the bytes of `place`.
        unsafe { helper::bpf_probe_read_user(place.as_mut_ptr().cast(), place.len() as u32, address as _) };
    }
}

#[inline(always)]
pub fn now_ns() -> u64 {
    // SAFETY: the helper has no preconditions.
    unsafe { helper::bpf_ktime_get_ns() }
}

#[inline(always)]
pub fn since_boot_ns() -> u64 {
    // SAFETY: the helper has no preconditions.
    unsafe { helper::bpf_ktime_get_boot_ns() }
}

pub struct KernelDice;

impl Dice for KernelDice {
    #[inline(always)]
    fn random(&mut self) -> u32 {
        // SAFETY: the helper has no preconditions.
        unsafe { helper::bpf_get_prandom_u32() }
    }

    #[inline(always)]
    fn now_ns(&mut self) -> u64 {
        now_ns()
    }
}

const PF_EXITING: u32 = 0x4;
const PF_IO_WORKER: u32 = 0x10;
const PF_KTHREAD: u32 = 0x20_0000;
const SMALLEST_KERNEL_STACK: u64 = 16 << 10;
const TASK_DEAD: u32 = 0x80;
/// How deep among PID namespaces memprof itself may be.
const MAX_PID_LEVEL: u64 = 8;
/// `struct upid` is a number and a pointer to its namespace.
const UPID_SIZE: u64 = 16;

/// The address of a `task_struct`.
#[derive(Clone, Copy)]
pub struct Task(pub u64);

impl Task {
    #[inline(always)]
    pub fn current() -> Self {
        // SAFETY: the helper has no preconditions.
        Self(unsafe { helper::bpf_get_current_task() })
    }

    #[inline(always)]
    pub fn field<T: Copy>(self, offset: u32) -> T {
        read(self.0, offset)
    }

    #[inline(always)]
    pub fn leader(self) -> Self {
        Self(self.field(setting!(layout.task_group_leader)))
    }

    #[inline(always)]
    pub fn kernel_tid(self) -> u32 {
        self.field(setting!(layout.task_pid))
    }

    #[inline(always)]
    pub fn kernel_pid(self) -> u32 {
        self.field(setting!(layout.task_tgid))
    }

    #[inline(always)]
    pub fn start_ns(self) -> u64 {
        self.field(setting!(layout.task_start_time))
    }

    #[inline(always)]
    pub fn start_since_boot_ns(self) -> u64 {
        self.field(setting!(layout.task_start_boottime))
    }

    /// Whether every thread of its process has begun to exit.
    #[inline(always)]
    pub fn is_last_to_exit(self) -> bool {
        read::<u32>(self.field(setting!(layout.task_signal)), setting!(layout.signal_live)) == 0
    }

    /// A hash of its root directory's mount and entry; 0 where that is of no interest.
    #[inline(always)]
    pub fn root(self) -> u64 {
        if setting!(introduces) == 0 {
            return 0;
        }
        let [mount, entry]: [u64; 2] = read(self.field(setting!(layout.task_fs)), setting!(layout.fs_root));
        mix(mix(0, mount), entry) >> 32
    }

    #[inline(always)]
    pub fn name(self) -> [u8; 16] {
        self.field(setting!(layout.task_comm))
    }

    #[inline(always)]
    pub fn mm(self) -> u64 {
        self.field(setting!(layout.task_mm))
    }

    #[inline(always)]
    pub fn is_blocked(self) -> bool {
        let state: u32 = self.field(setting!(layout.task_state));
        state != 0 && state & TASK_DEAD == 0
    }

    #[inline(always)]
    pub fn is_exiting(self) -> bool {
        self.field::<u32>(setting!(layout.task_flags)) & PF_EXITING != 0
    }

    #[inline(always)]
    pub fn never_runs_user_code(self) -> bool {
        self.field::<u32>(setting!(layout.task_flags)) & (PF_KTHREAD | PF_IO_WORKER) != 0
    }

    #[inline(always)]
    pub fn is_in_exec(self) -> bool {
        u32::from(self.field::<u8>(setting!(layout.task_in_execve))) & setting!(layout.task_in_execve_mask) != 0
    }

    /// The thread's id in memprof's PID namespace, or 0 if it has none there.
    #[inline(never)]
    pub fn tid(self) -> u32 {
        if setting!(pid_namespace) == 0 {
            return self.kernel_tid();
        }
        let pid: u64 = self.field(setting!(layout.task_thread_pid));
        // The counter is a whole word, since Linux 6.1's verifier forgets narrower ones that are spilled.
        for level in 1..MAX_PID_LEVEL + 1 {
            if level > read::<u32>(pid, setting!(layout.pid_level)).into() {
                break;
            }
            let [number, namespace]: [u64; 2] = read(pid + level * UPID_SIZE, setting!(layout.pid_numbers));
            if read::<u32>(namespace, setting!(layout.pid_namespace_inum)) == setting!(pid_namespace) {
                return number as u32;
            }
        }
        0
    }
}

/// A task whose type the verifier knows, which some helpers insist on.
#[derive(Clone, Copy)]
pub struct TypedTask(pub *mut task_struct);

impl TypedTask {
    #[inline(always)]
    pub fn current() -> Self {
        // SAFETY: the helper has no preconditions.
        Self(unsafe { helper::bpf_get_current_task_btf() })
    }

    #[inline(always)]
    pub fn untyped(self) -> Task {
        Task(self.0 as u64)
    }

    /// A plain load, where an untyped task needs a helper call.
    #[inline(always)]
    fn field<T: Copy>(self, offset: u32) -> T {
        // SAFETY: the verifier knows the offset, and checks the load against the task's type.
        unsafe { self.0.cast::<u8>().add(offset as usize).cast::<T>().read() }
    }

    #[inline(always)]
    pub fn kernel_pid(self) -> u32 {
        self.field(setting!(layout.task_tgid))
    }

    #[inline(always)]
    pub fn has_on_its_stack(self, address: u64) -> bool {
        let bottom: u64 = self.field(setting!(layout.task_stack));
        // Hidden from the compiler, which would subtract from the address: Linux 6.1 allows no arithmetic on a context.
        let surely_below = load(&(bottom + SMALLEST_KERNEL_STACK));
        // The user registers are kept at the top.
        address >= bottom && (address < surely_below || address < self.user_registers())
    }

    /// Where in its program it is, as far as two registers tell. Plain loads, for every page's sake.
    #[inline(always)]
    pub fn user_position(self) -> u64 {
        let registers = self.user_registers() as *const u8;
        // SAFETY: the verifier knows the offsets, and checks the loads against the registers' type.
        let register = |offset: u32| unsafe { registers.add(offset as usize).cast::<u64>().read() };
        mix(register(setting!(layout.regs_ip)) << 20, register(setting!(layout.regs_sp)))
    }

    /// The address of the registers with which the task entered the kernel.
    #[inline(always)]
    pub fn user_registers(self) -> u64 {
        // SAFETY: the verifier checks that this is a task.
        unsafe { helper::bpf_task_pt_regs(self.0) as u64 }
    }
}

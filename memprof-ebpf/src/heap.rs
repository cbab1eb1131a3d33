//! Runs when the preloaded heap library passes its probe point.

use aya_ebpf::EbpfContext;
use aya_ebpf::macros::uprobe;
use aya_ebpf::programs::ProbeContext;
use memprof_common::{heap, kind, slot};

use crate::filter;
use crate::kernel::{TypedTask, now_ns, read, read_user, setting};
use crate::maps::notify;
use crate::stack::{Program, Scratch};

#[uprobe]
fn heap_call(ctx: ProbeContext) -> u32 {
    handle(&ctx);
    0
}

#[inline(always)]
fn handle(ctx: &ProbeContext) -> Option<()> {
    let process = filter::current()?;
    let mut words = [0u64; 4];
    read_user(&mut words, read(TypedTask::current().user_registers(), setting!(layout.regs_argument)));
    let [call, first, second, weight] = words;
    let kind = match call {
        heap::ALLOCATED => {
            let scratch = Scratch::claim(Program::Heap, slot::HEAP_ALLOC, weight, now_ns())?;
            (scratch.sample.block, scratch.sample.block_size) = (first, second);
            scratch.send_current(ctx.as_ptr(), process);
            return Some(());
        }
        heap::FREED => kind::BLOCK_FREED,
        heap::KEPT => kind::BLOCK_KEPT,
        heap::TOTALS => kind::HEAP_TOTALS,
        _ => return None,
    };
    notify(kind, Some(process), first, second);
    Some(())
}

//! C++'s `new` and `delete`. The standard library builds them on `malloc`, but jemalloc and tcmalloc have their own.
//!
//! `std::bad_alloc` passes through these functions, which hold nothing that would need cleaning up.

use core::ffi::{CStr, c_void};

use crate::next::Next;
use crate::{allocated_by, c_family, freeing};

type Block = *mut c_void;

macro_rules! name {
    ($symbol:literal) => {
        match CStr::from_bytes_with_nul(concat!($symbol, "\0").as_bytes()) {
            Ok(name) => name,
            Err(_) => unreachable!(),
        }
    };
}

// After the size or the block come at most two more arguments, each a word. Passing on a register
// that the caller did not set does no harm, so one signature serves them all.
macro_rules! operators {
    (new: $($new:literal $alignment:expr,)* delete: $($delete:literal)*) => {
        $(const _: () = {
            #[unsafe(export_name = $new)]
            unsafe extern "C" fn new(size: usize, second: usize, third: usize) -> Block {
                static NEXT: Next<unsafe extern "C" fn(usize, usize, usize) -> Block> = Next::new(name!($new));
                // SAFETY: the caller's contract.
                allocated_by(size, || unsafe {
                    match NEXT.get() {
                        Some(new) => new(size, second, third),
                        None if $alignment => c_family::memalign(second, size),
                        None => c_family::malloc(size),
                    }
                })
            }
        };)*
        $(const _: () = {
            #[unsafe(export_name = $delete)]
            unsafe extern "C" fn delete(block: Block, second: usize, third: usize) {
                static NEXT: Next<unsafe extern "C" fn(Block, usize, usize)> = Next::new(name!($delete));
                freeing(block);
                // SAFETY: the caller's contract.
                unsafe { NEXT.get().map_or_else(|| c_family::free(block), |delete| delete(block, second, third)) }
            }
        };)*
    };
}

operators! {
    new:
    "_Znwm" false,
    "_Znam" false,
    "_ZnwmRKSt9nothrow_t" false,
    "_ZnamRKSt9nothrow_t" false,
    "_ZnwmSt11align_val_t" true,
    "_ZnamSt11align_val_t" true,
    "_ZnwmSt11align_val_tRKSt9nothrow_t" true,
    "_ZnamSt11align_val_tRKSt9nothrow_t" true,
    delete:
    "_ZdlPv" "_ZdaPv" "_ZdlPvm" "_ZdaPvm" "_ZdlPvRKSt9nothrow_t" "_ZdaPvRKSt9nothrow_t"
    "_ZdlPvSt11align_val_t" "_ZdaPvSt11align_val_t" "_ZdlPvmSt11align_val_t" "_ZdaPvmSt11align_val_t"
    "_ZdlPvSt11align_val_tRKSt9nothrow_t" "_ZdaPvSt11align_val_tRKSt9nothrow_t"
}

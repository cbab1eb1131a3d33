//! Finds the functions that the program would have called without this library.

use core::ffi::{CStr, c_char, c_int, c_void};
use core::marker::PhantomData;
use core::ptr::null_mut;
use core::sync::atomic::AtomicPtr;
use core::sync::atomic::Ordering::Relaxed;

use crate::counter;

const RTLD_NEXT: *mut c_void = usize::MAX as _;
const RTLD_LAZY_NOLOAD: c_int = 1 | 4;
/// A C++ plug-in of a C program brings its runtime with it, outside the search for the next definition.
const CPP_RUNTIMES: [&CStr; 2] = [c"libstdc++.so.6", c"libc++.so.1"];
/// Stands for a function that was looked for and is not there.
const MISSING: *mut c_void = core::ptr::without_provenance_mut(1);

unsafe extern "C" {
    fn dlsym(handle: *mut c_void, name: *const c_char) -> *mut c_void;
    fn dlopen(name: *const c_char, flags: c_int) -> *mut c_void;
    safe fn dlerror() -> *mut c_char;
    safe fn __errno_location() -> *mut c_int;
    pub safe fn abort() -> !;
}

/// `F` is the type of a pointer to the function.
pub struct Next<F> {
    name: &'static CStr,
    address: AtomicPtr<c_void>,
    signature: PhantomData<F>,
}

impl<F: Copy> Next<F> {
    pub const fn new(name: &'static CStr) -> Self {
        Self { name, address: AtomicPtr::new(null_mut()), signature: PhantomData }
    }

    /// `None` if there is no such function, or if the dynamic loader is allocating in order to find one.
    #[inline(always)]
    pub fn get(&self) -> Option<F> {
        let known = self.address.load(Relaxed);
        let address = if known > MISSING { known } else { find(self.name, &self.address) };
        // SAFETY: `F` is a function pointer, of the type that the function of this name has.
        (address > MISSING).then(|| unsafe { core::mem::transmute_copy(&address) })
    }
}

#[cold]
#[inline(never)]
fn find(name: &CStr, known: &AtomicPtr<c_void>) -> *mut c_void {
    let is_cpp = name.to_bytes().starts_with(b"_Z");
    if known.load(Relaxed).is_null() && !counter::set_searching(true) {
        // SAFETY: the names end in NULs, and `errno` is this thread's.
        unsafe {
            let errno = *__errno_location();
            let mut address = dlsym(RTLD_NEXT, name.as_ptr());
            let is_elsewhere = address.is_null();
            for runtime in CPP_RUNTIMES.into_iter().filter(|_| is_cpp && is_elsewhere) {
                let runtime = dlopen(runtime.as_ptr(), RTLD_LAZY_NOLOAD);
                if address.is_null() && !runtime.is_null() {
                    address = dlsym(runtime, name.as_ptr());
                }
            }
            if is_elsewhere {
                // The program must not be told of this failure.
                dlerror();
            }
            known.store(address.max(MISSING), Relaxed);
            *__errno_location() = errno;
        }
        counter::set_searching(false);
    }
    known.load(Relaxed)
}

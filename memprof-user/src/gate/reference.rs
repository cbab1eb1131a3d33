//! Fixed work, whose time says how fast the machine is at the moment.

use std::hint::black_box;

use crate::model::gate::Reference;
use crate::sys::clock::thread_cpu_ns;

/// More than a core's own caches hold.
const WORDS: usize = 1 << 20;

/// Baselines hold its times, so a change to the work needs a new version of their format.
pub fn measure() -> Reference {
    let timed = |work: &mut dyn FnMut()| {
        let start_ns = thread_cpu_ns();
        work();
        thread_cpu_ns() - start_ns
    };
    let next = |state: u64| state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
    // Several chains at once keep the core's units busy, so that a neighbour on the same core shows.
    let mut states = [1, 2, 3, 4, 5, 6];
    let core = timed(&mut || (0..1_000_000).for_each(|_| states = black_box(states.map(next))));
    let (mut words, mut state) = (vec![1u64; WORDS], 1);
    let memory = timed(&mut || {
        for _ in 0..200_000 {
            let word = &mut words[(state >> 40) as usize % WORDS];
            state = next(state ^ std::mem::replace(word, state));
        }
    });
    black_box(words);
    [core, memory]
}

//! What `cargo xtask run` profiles: four jobs that each use the machine in their own way.

use std::collections::HashMap;
use std::hint::black_box;
use std::time::{Duration, Instant};

const RUN_TIME: Duration = Duration::from_secs(3);

/// Vectorised arithmetic on data in the cache: few cycles for each instruction.
#[inline(never)]
fn add_columns(sums: &mut [f32], column: &[f32]) {
    for _ in 0..100_000 {
        sums.iter_mut().zip(black_box(column)).for_each(|(sum, value)| *sum += value);
    }
}

/// Each step waits for memory: many cycles for each instruction.
#[inline(never)]
fn chase_pointers(next: &[u32], start: u32) -> u32 {
    (0..200_000).fold(start, |at, _| next[at as usize])
}

/// Fresh pages, which the kernel has to find and clear.
#[inline(never)]
fn fill_buffer() -> Vec<u8> {
    vec![1; 48 << 20]
}

/// Ordinary work: formatting, hashing and allocating.
#[inline(never)]
fn count_words() -> usize {
    let mut counts = HashMap::<String, u32>::new();
    for number in 0..250_000u64 {
        *counts.entry(format!("word{}", number * number % 40_009)).or_default() += 1;
    }
    counts.len()
}

/// One cycle through all the entries, in an order that no prefetcher can guess.
#[inline(never)]
fn build_links(entries: u32) -> Vec<u32> {
    (0..entries).map(|at| at.wrapping_mul(1_664_525).wrapping_add(1_013_904_223) % entries).collect()
}

fn main() {
    let (links, column, mut sums) = (build_links(1 << 24), [0.5; 2048], [0.0; 2048]);
    let (started, mut at) = (Instant::now(), 0);
    while started.elapsed() < RUN_TIME {
        add_columns(&mut sums, &column);
        at = chase_pointers(&links, at);
        black_box((fill_buffer(), count_words()));
    }
    black_box((sums, at));
}

//! The process that an experiment records.

use std::hint::black_box;
use std::time::{Duration, Instant};

use anyhow::Result;

use super::{Experiment, Place};
use crate::sys::blocks::{self, Block};

const DEFAULT_RAMP: Duration = Duration::from_millis(500);
/// Before, between and after the two ramps, so that each level can be read off the plot.
const PLATEAU: Duration = Duration::from_millis(150);

/// Keeps an even pace, even with delays that are too short to sleep for.
struct Pace {
    delay: Duration,
    due: Instant,
}

impl Pace {
    fn wait(&mut self, delay: Duration) {
        self.due += delay;
        std::thread::sleep(self.due.saturating_duration_since(Instant::now()));
    }

    fn step(&mut self) {
        self.wait(self.delay);
    }

    fn rest(&mut self) {
        self.due = Instant::now();
        self.wait(PLATEAU);
    }
}

pub fn perform(experiment: &Experiment) -> Result<()> {
    experiment.check()?;
    blocks::prepare(experiment.trim_threshold)?;
    let delay = experiment.delay.unwrap_or(DEFAULT_RAMP / experiment.count as u32);
    let (mut pace, bytes) = (Pace { delay, due: Instant::now() }, experiment.block_bytes as usize);
    pace.rest();
    if experiment.place == Place::Stack {
        grow_stack(&raw const pace as usize, bytes, experiment.count as usize, 0, &mut pace);
        await_sample();
    } else {
        // The list itself must not be part of the heap that is measured.
        let mut held = blocks::List::new(experiment.count as usize)?;
        for _ in 0..experiment.count {
            held.push(take_block(experiment)?);
            pace.step();
        }
        pace.rest();
        while held.pop().is_some() {
            pace.step();
        }
    }
    pace.rest();
    Ok(())
}

#[inline(never)]
fn take_block(experiment: &Experiment) -> Result<Block> {
    let bytes = experiment.block_bytes as usize;
    let mut block = if experiment.place == Place::Heap { Block::from_heap(bytes)? } else { Block::mapped(bytes)? };
    if experiment.fills {
        block.fill();
    }
    Ok(block)
}

/// The stack's depth is known only at samples, and a sleeping thread has none.
fn await_sample() {
    let until = Instant::now() + Duration::from_millis(3);
    while Instant::now() < until {}
}

/// Calls itself until the stack below `top` holds all the blocks. Calls write to the stack, so they are always filled.
#[inline(never)]
fn grow_stack(top: usize, block_bytes: usize, count: usize, blocks_before: usize, pace: &mut Pace) {
    let frame = black_box([0u8; 2000]);
    let blocks = ((top - frame.as_ptr() as usize) / block_bytes).min(count);
    let pause = |pace: &mut Pace| {
        (blocks_before..blocks).for_each(|_| pace.step());
        (blocks > blocks_before).then(await_sample);
    };
    pause(pace);
    if blocks < count {
        grow_stack(top, block_bytes, count, blocks, pace);
    } else {
        pace.rest();
    }
    pause(pace);
    black_box(&frame);
}

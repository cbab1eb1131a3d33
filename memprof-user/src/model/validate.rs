//! The checks after which no reader can index out of bounds or overflow a sum.

use std::fmt;

use super::{MAX_DEPTH, MAX_FRAMES, Recording};

#[derive(Debug, PartialEq)]
pub struct Invalid(&'static str);

impl fmt::Display for Invalid {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(self.0)
    }
}

impl std::error::Error for Invalid {}

fn require(holds: bool, otherwise: &'static str) -> Result<(), Invalid> {
    if holds { Ok(()) } else { Err(Invalid(otherwise)) }
}

fn within<T>(index: u32, table: &[T]) -> bool {
    (index as usize) < table.len()
}

impl Recording {
    pub fn validate(&self) -> Result<(), Invalid> {
        // The names of events and snapshots become file names.
        let plain = |name: &str| {
            let allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"-_".contains(&byte);
            (1..=64).contains(&name.len()) && name.bytes().all(allowed)
        };
        require(self.events.iter().all(|event| plain(&event.name)), "an event's name is not a plain word")?;
        let mut files = self.snapshots.iter().flat_map(|snapshot| snapshot.files.keys());
        require(
            files.all(|name| plain(name.strip_prefix("system/").unwrap_or(name))),
            "a snapshot's name is not a plain word",
        )?;
        let mut processes =
            self.tasks.iter().map(|task| task.process).chain(self.marks.iter().map(|mark| mark.process)).flatten();
        require(processes.all(|process| within(process, &self.processes)), "a task or a mark has no process")?;
        for location in &self.locations {
            require(location.module.is_none_or(|module| within(module, &self.modules)), "a location has no module")?;
            let named = location.frames.iter().all(|frame| within(frame.function, &self.functions));
            require(named && !location.frames.is_empty(), "a location has no function")?;
        }
        let mut frames = 0;
        for stack in &self.stacks {
            let mut depth = 0;
            for &location in &stack.locations {
                require(within(location, &self.locations), "a stack has an unknown location")?;
                depth += self.locations[location as usize].frames.len();
            }
            require(depth <= MAX_DEPTH, "a stack is deeper than 65,536 frames")?;
            frames += depth;
            require(frames <= MAX_FRAMES, "its stacks have more than 536 million frames together")?;
        }
        let mut totals = vec![(0u128, 0u128); self.events.len()];
        for sample in self.samples.iter().chain(&self.history) {
            let known = within(sample.task, &self.tasks) && within(sample.stack, &self.stacks);
            require(known && within(sample.event, &self.events), "a sample has an unknown event, task or stack")?;
            let (value, count) = &mut totals[sample.event as usize];
            *value += u128::from(sample.value);
            *count += u128::from(sample.count);
        }
        let fits = |&(value, count): &(u128, u128)| value.max(count) <= i64::MAX as u128;
        require(totals.iter().all(fits), "an event's total does not fit in 63 bits")
    }
}

//! How much a recording may hold. A file says how long each table is, so one that is too long is refused unread.

use std::marker::PhantomData;

use serde::de::{Deserialize, Deserializer, Error, SeqAccess, Visitor};

pub const MAX_EVENTS: usize = 256;
/// Of processes, tasks, functions and the like.
pub const MAX_NAMED: usize = 8_000_000;
/// Of locations, and of stacks.
pub const MAX_STACKS: usize = 16_000_000;
pub const MAX_SAMPLES: usize = 64_000_000;
/// In one stack, inlined ones included.
pub const MAX_DEPTH: usize = 65_536;
/// In all stacks together.
pub const MAX_FRAMES: usize = 1 << 29;

impl super::Recording {
    /// For the tables that a long recording fills first.
    pub fn is_within_limits(&self) -> bool {
        self.samples.len().max(self.history.len()) <= MAX_SAMPLES
            && self.stacks.len().max(self.locations.len()) <= MAX_STACKS
            && self.processes.len().max(self.tasks.len()).max(self.system.len()) <= MAX_NAMED
    }
}

pub fn at_most<'de, const LIMIT: usize, D: Deserializer<'de>, T: Deserialize<'de>>(
    input: D,
) -> Result<Vec<T>, D::Error> {
    struct Table<T>(usize, PhantomData<T>);

    impl<'de, T: Deserialize<'de>> Visitor<'de> for Table<T> {
        type Value = Vec<T>;

        fn expecting(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
            write!(formatter, "a table of at most {} rows", self.0)
        }

        fn visit_seq<A: SeqAccess<'de>>(self, rows: A) -> Result<Vec<T>, A::Error> {
            match rows.size_hint() {
                Some(length) if length > self.0 => Err(Error::invalid_length(length, &self)),
                _ => Vec::deserialize(serde::de::value::SeqAccessDeserializer::new(rows)),
            }
        }
    }

    input.deserialize_seq(Table(LIMIT, PhantomData))
}

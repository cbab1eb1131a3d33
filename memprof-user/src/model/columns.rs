//! A table of samples is stored as one column for each field, which compresses to two thirds of what rows do.

use serde::de::Error;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::Sample;
use super::limits::{MAX_SAMPLES, at_most};

pub fn serialize<S: Serializer>(samples: &[Sample], output: S) -> Result<S::Ok, S::Error> {
    struct Field<'a>(&'a [Sample], fn(&Sample) -> u64);

    impl Serialize for Field<'_> {
        fn serialize<S: Serializer>(&self, output: S) -> Result<S::Ok, S::Error> {
            output.collect_seq(self.0.iter().map(self.1))
        }
    }

    let fields: [fn(&Sample) -> u64; 6] = [
        |sample| sample.event.into(),
        |sample| sample.task.into(),
        |sample| sample.stack.into(),
        |sample| sample.tick.into(),
        |sample| sample.value,
        |sample| sample.count,
    ];
    fields.map(|field| Field(samples, field)).serialize(output)
}

#[derive(Deserialize)]
#[serde(transparent, bound = "T: Deserialize<'de>")]
struct Column<T>(#[serde(deserialize_with = "at_most::<MAX_SAMPLES, _, _>")] Vec<T>);

pub fn deserialize<'de, D: Deserializer<'de>>(input: D) -> Result<Vec<Sample>, D::Error> {
    let (Column(events), Column(tasks), Column(stacks), Column(ticks), Column(values), Column(counts)) =
        Deserialize::deserialize(input)?;
    if [tasks.len(), stacks.len(), ticks.len(), values.len(), counts.len()] != [events.len(); 5] {
        return Err(Error::custom("the columns of its samples differ in length"));
    }
    let sample = |row: usize| Sample {
        event: events[row],
        task: tasks[row],
        stack: stacks[row],
        tick: ticks[row],
        value: values[row],
        count: counts[row],
    };
    Ok((0..events.len()).map(sample).collect())
}

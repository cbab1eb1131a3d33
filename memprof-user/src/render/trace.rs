//! Finds the events in another program's Chrome trace, and adds to them without touching a byte of what is there.

use std::collections::HashSet;
use std::ops::Range;

use anyhow::{Result, anyhow};
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::Value;

pub struct Trace<'a> {
    text: &'a str,
    /// Where the last event ends.
    end_of_events: usize,
    /// What a writer that was cut off left unwritten.
    missing_end: Option<&'static str>,
    /// From the first event's start to the last one's end.
    pub range_us: Option<Range<f64>>,
    pub pids: HashSet<u64>,
    /// When its clock read 0, as clang says.
    pub zero_unix_us: Option<f64>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Event {
    ph: Value,
    ts: Value,
    dur: Value,
    pid: Value,
}

/// Some writers put numbers in quotes.
fn number(value: &Value) -> Option<f64> {
    value.as_f64().or_else(|| value.as_str()?.parse().ok()).filter(|number| number.is_finite())
}

struct Cursor<'a> {
    text: &'a str,
    at: usize,
}

impl<'a> Cursor<'a> {
    /// Passes `token` if it comes next. The empty one stands for the end.
    fn skip(&mut self, token: &str) -> bool {
        let rest = self.text[self.at..].trim_start();
        let is_next = rest.starts_with(token) && token.is_empty() == rest.is_empty();
        self.at = self.text.len() - rest.len() + if is_next { token.len() } else { 0 };
        is_next
    }

    fn value<T: Deserialize<'a>>(&mut self) -> Result<T> {
        let mut values = serde_json::Deserializer::from_str(&self.text[self.at..]).into_iter();
        let value = values.next().and_then(Result::ok).ok_or_else(|| self.error())?;
        self.at += values.byte_offset();
        Ok(value)
    }

    fn error(&self) -> anyhow::Error {
        let line = self.text[..self.at].matches('\n').count() + 1;
        anyhow!(
            "what starts on line {line} is not part of a Chrome trace. Give a JSON array of events, or an object with `traceEvents`"
        )
    }
}

impl<'a> Trace<'a> {
    pub fn parse(text: &'a str) -> Result<Self> {
        let mut trace = Self {
            text,
            end_of_events: 0,
            missing_end: None,
            range_us: None,
            pids: HashSet::new(),
            zero_unix_us: None,
        };
        let mut cursor = Cursor { text, at: 0 };
        if cursor.skip("{") {
            while trace.missing_end.is_none() && !cursor.skip("}") {
                let key: String = cursor.value()?;
                cursor.skip(":").then_some(()).ok_or_else(|| cursor.error())?;
                match key.as_str() {
                    "traceEvents" => trace.read_events(&mut cursor, "]}\n")?,
                    "beginningOfTime" => trace.zero_unix_us = number(&cursor.value()?),
                    _ => _ = cursor.value::<IgnoredAny>()?,
                }
                cursor.skip(",");
            }
        } else {
            trace.read_events(&mut cursor, "]\n")?;
        }
        if cursor.skip("") { Ok(trace) } else { Err(cursor.error()) }
    }

    fn read_events(&mut self, cursor: &mut Cursor<'a>, end: &'static str) -> Result<()> {
        cursor.skip("[").then_some(()).ok_or_else(|| cursor.error())?;
        while !cursor.skip("]") {
            if cursor.skip("") {
                self.missing_end = Some(end);
                break;
            }
            let event: Event = cursor.value()?;
            self.end_of_events = cursor.at;
            self.pids.extend(number(&event.pid).map(|pid| pid as u64));
            // Metadata has a time of 0, or any.
            if let Some(start) = number(&event.ts).filter(|_| event.ph != "M") {
                let end = start + number(&event.dur).unwrap_or(0.0).max(0.0);
                self.range_us =
                    Some(self.range_us.as_ref().map_or(start..end, |range| range.start.min(start)..range.end.max(end)));
            }
            cursor.skip(",");
        }
        Ok(())
    }

    /// The trace, which must have an event, with more after its last.
    pub fn with_events(&self, events: &[String]) -> String {
        let (before, after) = self.text.split_at(self.end_of_events);
        let added: String = events.iter().flat_map(|event| [",\n", event]).collect();
        [before, &added, self.missing_end.unwrap_or(after)].concat()
    }
}

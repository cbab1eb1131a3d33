//! Times as people type them.

use std::time::Duration;

use anyhow::{Context, Result};
use jiff::civil::{DateTime, Time};
use jiff::tz::TimeZone;
use jiff::{Timestamp, ToSpan};

use crate::model::Run;

#[derive(Clone, Copy, Debug)]
pub enum Moment {
    AfterStart(Duration),
    BeforeEnd(Duration),
    Exact(Timestamp),
    Local(DateTime),
    /// On whichever day brings it nearest to the recording.
    OfDay(Time),
}

impl Moment {
    pub fn parse(text: &str) -> Result<Self, &'static str> {
        let text = text.trim().trim_end_matches(" ago");
        let length = |text: &str| {
            text.parse()
                .ok()
                .and_then(|seconds| Duration::try_from_secs_f64(seconds).ok())
                .or_else(|| humantime::parse_duration(text).ok())
        };
        let of_day = || Time::strptime("%H:%M", text).ok().or_else(|| text.parse().ok());
        (text.strip_prefix('-').and_then(length).map(Self::BeforeEnd))
            .or_else(|| length(text).map(Self::AfterStart))
            .or_else(|| text.parse().ok().map(Self::Exact))
            .or_else(|| text.parse().ok().map(Self::Local))
            .or_else(|| of_day().map(Self::OfDay))
            .ok_or("give a time such as 10m (from the start; ago, for an agent), one before the end such as -10s, 03:10, or 2027-01-02T03:10:00Z")
    }

    /// For the windows of an agent, which end at `end_ns`: a length of time is that long ago, and a time of day the
    /// latest such. The end of a stretch is the first such after its start.
    pub fn in_history([since, until]: [Option<Self>; 2], end_ns: u64, now_ns: u64) -> Result<[Option<u64>; 2]> {
        const DAY_NS: u64 = 86_400_000_000_000;
        let resolve = |moment: Self, latest_ns: u64| match moment {
            Self::AfterStart(ago) => Self::BeforeEnd(ago).unix_ns(&Run { duration_ns: now_ns, ..Run::default() }),
            Self::OfDay(_) => moment.unix_ns(&Run {
                start_unix_ns: latest_ns.saturating_sub(DAY_NS),
                duration_ns: DAY_NS,
                ..Run::default()
            }),
            _ => moment.unix_ns(&Run { duration_ns: end_ns, ..Run::default() }),
        };
        // A time just after the last window does not mean the day before.
        let soon_ns = end_ns.saturating_add(DAY_NS / 24);
        let since_ns = since.map(|since| resolve(since, soon_ns.min(now_ns).max(end_ns))).transpose()?;
        let latest_ns = since_ns.map_or(soon_ns, |since_ns| since_ns.saturating_add(DAY_NS));
        Ok([since_ns, until.map(|until| resolve(until, latest_ns)).transpose()?])
    }

    pub fn exact(unix_ns: u64) -> Self {
        Self::Exact(Timestamp::from_nanosecond(unix_ns.into()).unwrap_or(Timestamp::MAX))
    }

    pub fn unix_ns(self, run: &Run) -> Result<u64> {
        let (start, length) = (i128::from(run.start_unix_ns), i128::from(run.duration_ns));
        let local = |time: DateTime| TimeZone::system().to_timestamp(time).map(Timestamp::as_nanosecond);
        let unix_ns = match self {
            Self::AfterStart(after) => start + after.as_nanos() as i128,
            Self::BeforeEnd(before) => start + length - before.as_nanos() as i128,
            Self::Exact(time) => time.as_nanosecond(),
            Self::Local(time) => local(time)?,
            Self::OfDay(time) => {
                let day = TimeZone::system().to_datetime(Timestamp::from_nanosecond(start + length / 2)?).date();
                let on_days = [-1, 0, 1]
                    .into_iter()
                    .filter_map(|days| local(day.checked_add(days.days()).ok()?.to_datetime(time)).ok());
                on_days
                    .min_by_key(|time| (time - start - length / 2).abs())
                    .context("that time of day does not exist")?
            }
        };
        Ok(unix_ns.clamp(0, u64::MAX.into()) as u64)
    }
}

//! Questions about folded stacks.

use std::fmt;

use crate::{assert_near, timing};

#[derive(Clone)]
pub struct Folded(pub Vec<(Vec<String>, f64)>);

/// Whether the frames of `chain` follow each other in `frames`. Inlined frames count only where the
/// chain has one; `...` skips any frames; a trailing `*` matches the rest of a name.
fn contains(frames: &[String], chain: &str) -> bool {
    let frames: Vec<_> = frames.iter().filter(|frame| chain.contains("_[i]") || !frame.ends_with("_[i]")).collect();
    let matches = |(frame, name): (&&String, &&str)| {
        name.strip_suffix('*').map_or(frame == name, |start| frame.starts_with(start))
    };
    let find = |from: usize, run: &str| {
        let names: Vec<_> = run.split(';').collect();
        let at = frames[from..].windows(names.len()).position(|window| window.iter().zip(&names).all(matches))?;
        Some(from + at + names.len())
    };
    chain.split(";...;").try_fold(0, find).is_some()
}

impl Folded {
    pub fn parse(text: &str) -> Self {
        let line = |line: &str| {
            let (stack, value) = line.rsplit_once(' ').unwrap();
            (stack.split(';').map(str::to_owned).collect(), value.parse::<u64>().unwrap() as f64)
        };
        Self(text.lines().map(line).collect())
    }

    pub fn total(&self) -> f64 {
        self.0.iter().map(|(_, value)| value).sum()
    }

    /// The stacks that contain `chain`, such as `main;...;work`.
    pub fn with(&self, chain: &str) -> Self {
        Self(self.0.iter().filter(|(frames, _)| contains(frames, chain)).cloned().collect())
    }

    pub fn value(&self, chain: &str) -> f64 {
        self.with(chain).total()
    }

    pub fn share(&self, chain: &str) -> f64 {
        self.value(chain) / self.total()
    }

    pub fn whole_share(&self) -> f64 {
        1.0 - self.share("[incomplete]") - self.share("[lost]")
    }

    #[track_caller]
    pub fn assert_share(&self, chain: &str, expected: f64, tolerance: f64) {
        let share = self.share(chain);
        assert!((share - expected).abs() <= timing(tolerance), "{chain} has {share}, not {expected}\n{self:?}");
    }

    /// Checks that there are stacks with `outer`, and that next to all of them have `chain`.
    #[track_caller]
    pub fn assert_all(&self, outer: &str, chain: &str) {
        assert!(self.value(outer) > 0.0, "there is no {outer}\n{self:?}");
        self.with(outer).assert_share(chain, 1.0, 0.02);
    }

    #[track_caller]
    pub fn assert_none(&self, chain: &str) {
        assert!(self.with(chain).0.is_empty(), "there is {chain}\n{:?}", self.with(chain));
    }

    #[track_caller]
    pub fn assert_whole(&self, at_least: f64) {
        assert!(
            self.whole_share() >= at_least,
            "only {} is whole\n{:?}",
            self.whole_share(),
            self.with("[incomplete]")
        );
    }

    /// Checks the shares of the `split` workload, within `points` of a hundred.
    #[track_caller]
    pub fn assert_split(&self, points: f64) {
        let inside = self.with("main;run");
        assert!(inside.total() > 0.0, "{self:?}");
        for (function, share) in [("half", 50.0), ("third", 30.0), ("fifth", 20.0)] {
            assert_near(100.0 * inside.share(&format!("main;run;{function}")), share, timing(points));
        }
    }
}

/// The heaviest stacks.
impl fmt::Debug for Folded {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut stacks: Vec<_> = self.0.iter().collect();
        stacks.sort_by(|a, b| b.1.total_cmp(&a.1));
        stacks.iter().take(15).try_for_each(|(frames, value)| writeln!(formatter, "{:.700} {value}", frames.join(";")))
    }
}

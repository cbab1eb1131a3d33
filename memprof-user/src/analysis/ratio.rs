//! Each frame's inclusive ratio of two events, such as cycles per instruction.

use super::tree::{Node, Tree};
use crate::model::{self, Event, Recording, Unit};

/// With this many samples of each event, a ratio is good to about 30%. With fewer, none is shown.
pub const MIN_SAMPLES: u64 = 25;
/// CPI has one scale everywhere, so that graphs can be compared: four instructions a cycle to four cycles each.
const CPI_SCALE: Scale = Scale { low: 0.25, high: 4.0, is_logarithmic: true };
/// For other ratios, this share of the graph's area lies beyond each end of the scale.
const OUTLIERS: f64 = 0.05;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Scale {
    pub low: f64,
    pub high: f64,
    is_logarithmic: bool,
}

impl Scale {
    /// From 0 at the low end to 1 at the high end.
    pub fn position(&self, ratio: f64) -> f64 {
        let axis = |value: f64| if self.is_logarithmic { value.ln() } else { value };
        (axis(ratio.clamp(self.low, self.high)) - axis(self.low)) / (axis(self.high) - axis(self.low))
    }

    pub fn middle(&self) -> f64 {
        if self.is_logarithmic { (self.low * self.high).sqrt() } else { self.low.midpoint(self.high) }
    }
}

/// The tree's side 0 is the numerator and its side 1 the denominator.
pub struct Ratio<'a> {
    pub tree: Tree,
    pub events: [&'a Event; 2],
    /// The side that gives the frames their widths.
    pub width: usize,
    pub scale: Scale,
}

impl<'a> Ratio<'a> {
    pub fn new(recording: &'a Recording, numerator: u32, denominator: u32, by_thread: bool) -> Self {
        let events = [numerator, denominator].map(|event| &recording.events[event as usize]);
        let is_time = |event: &Event| event.unit == Unit::Nanoseconds || event.name == model::CYCLES;
        // With a rate over time, the functions that have none of the event would otherwise vanish.
        let width = usize::from(is_time(events[1]) && !is_time(events[0]));
        let tree = Tree::build(&[(recording, numerator), (recording, denominator)], by_thread);
        let mut ratio = Self { tree, events, width, scale: CPI_SCALE };
        if !ratio.is_cpi() {
            ratio.scale = ratio.fitted_scale();
        }
        ratio
    }

    pub fn is_cpi(&self) -> bool {
        self.events.map(|event| event.name.as_str()) == [model::CYCLES, model::INSTRUCTIONS]
    }

    /// The ratio, with time in seconds. `None` if there are too few samples to tell.
    pub fn of(&self, node: &Node) -> Option<f64> {
        let ([above, below], all) = (node.total, self.tree.nodes[0].total);
        // Few samples where many were to be expected say as much as many do: the ratio is low.
        let expected = all[0].count as f64 * below.value as f64 / all[1].value as f64;
        let is_known = below.count >= MIN_SAMPLES && (above.count >= MIN_SAMPLES || expected >= MIN_SAMPLES as f64);
        let amount = |side: usize| {
            node.total[side].value as f64 / if self.events[side].unit == Unit::Nanoseconds { 1e9 } else { 1.0 }
        };
        (is_known && below.value > 0).then(|| amount(0) / amount(1))
    }

    fn fitted_scale(&self) -> Scale {
        let area = |node: &Node| Some((self.of(node)?, node.total[self.width].value as f64));
        let mut areas: Vec<_> = self.tree.nodes.iter().filter_map(area).collect();
        areas.sort_unstable_by(|a, b| a.0.total_cmp(&b.0));
        let total: f64 = areas.iter().map(|&(_, area)| area).sum();
        let quantile = |share: f64| {
            let mut below = 0.0;
            let reached = areas.iter().find(|&&(_, area)| {
                below += area;
                below >= total * share
            });
            reached.map_or(0.0, |&(ratio, _)| ratio)
        };
        let (low, high) = (quantile(OUTLIERS), quantile(1.0 - OUTLIERS));
        // Where all frames are alike, their noise must not be stretched over the whole scale.
        let (middle, half) = (low.midpoint(high), ((high - low) / 2.0).max(high / 3.0).max(f64::MIN_POSITIVE));
        Scale { low: (middle - half).max(0.0), high: middle + half, is_logarithmic: false }
    }
}

//! The CPI graph, and its like for any two events.

use std::io;

use inferno::flamegraph::color::Color;

use super::flame::{GREY, Graph, meaning, title};
use super::text::{count, figure};
use crate::analysis::ratio::Ratio;
use crate::model::{Event, Recording, Unit};

/// From low to high, through a pale yellow that cannot be taken for grey.
const STOPS: [[u8; 3]; 5] = [[80, 135, 235], [150, 200, 245], [250, 240, 175], [250, 160, 100], [230, 70, 60]];

pub fn color(position: f64) -> Color {
    let along = position.clamp(0.0, 1.0) * (STOPS.len() - 1) as f64;
    let stop = (along as usize).min(STOPS.len() - 2);
    let mix = |channel: usize| {
        let (from, to) = (f64::from(STOPS[stop][channel]), f64::from(STOPS[stop + 1][channel]));
        (from + (to - from) * (along - stop as f64)).round() as u8
    };
    Color { r: mix(0), g: mix(1), b: mix(2) }
}

pub fn draw(recording: &Recording, ratio: &Ratio<'_>) -> io::Result<String> {
    let text = |value: f64| if value >= 1000.0 { count(value) } else { figure(value) };
    let in_seconds = |event: &Event| {
        if event.unit == Unit::Nanoseconds { format!("{} second", event.name) } else { event.name.clone() }
    };
    let (what, colour) = if ratio.is_cpi() {
        ("CPI".to_owned(), "cycles per instruction with callees, from blue (flowing) to red (stalled)".to_owned())
    } else {
        let what = format!("{}/{}", ratio.events[0].name, ratio.events[1].name);
        (
            what,
            format!(
                "{} per {} with callees, from blue (low) to red (high)",
                in_seconds(ratio.events[0]),
                in_seconds(ratio.events[1])
            ),
        )
    };
    let overall = ratio.of(&ratio.tree.nodes[0]).map(|value| format!(" {}", text(value))).unwrap_or_default();
    let event = ratio.events[ratio.width];
    let graph = Graph {
        tree: &ratio.tree,
        widths: ratio.tree.totals(ratio.width),
        event,
        title: title(&format!("{what}{overall}"), recording),
        subtitle: format!("Width is {}. Colour and [figure] are {colour}. Grey: too few samples.", meaning(event)),
        legend: legend([ratio.scale.low, ratio.scale.middle(), ratio.scale.high].map(text)),
    };
    graph.draw(|node| match ratio.of(&ratio.tree.nodes[node]) {
        Some(value) => (format!("[{}] ", text(value)), color(ratio.scale.position(value))),
        None => (String::new(), GREY),
    })
}

/// A bar of the colours, with the figures at its ends and its middle.
pub fn legend([low, middle, high]: [String; 3]) -> String {
    let stop = |(index, [r, g, b]): (usize, [u8; 3])| {
        format!(r#"<stop offset="{}%" stop-color="rgb({r},{g},{b})"/>"#, index * 25)
    };
    let stops: String = STOPS.into_iter().enumerate().map(stop).collect();
    let label = |x, anchor, text| {
        format!(r#"<text x="{x}" y="30" text-anchor="{anchor}" style="font-size:10px">{text}</text>"#)
    };
    format!(
        r#"<svg id="legend" x="100" width="150" height="34"><linearGradient id="scale">{stops}</linearGradient><rect y="8" width="150" height="11" fill="url(#scale)"/>{}{}{}</svg>"#,
        label(0, "start", low),
        label(75, "middle", middle),
        label(150, "end", high),
    )
}

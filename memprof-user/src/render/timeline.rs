//! One process's memory over time, as numbers and as a picture.

use anyhow::{Result, anyhow};
use plotters::prelude::*;

use super::text::{amount, clipped};
use crate::model::{Point, Process, Unit};

const SIZE: (u32, u32) = (1100, 560);
const FONT: &str = "sans-serif";

pub type Series = (&'static str, fn(&Point) -> Option<u64>);

pub const SERIES: [Series; 4] = [
    ("heap", |point| point.heap),
    ("stack", |point| point.stack),
    ("kmem", |point| point.kmem),
    ("rss", |point| Some(point.rss)),
];
/// Each series' meaning, colour and line width. They often coincide, so the earlier ones are wider.
const STYLES: [(&str, RGBColor, u32); 4] = [
    ("heap in use", RGBColor(213, 94, 0), 5),
    ("stack depth", RGBColor(0, 158, 115), 4),
    ("pages owned (kmem)", RGBColor(0, 114, 178), 3),
    ("resident (RSS)", RGBColor(60, 60, 60), 1),
];

/// Nanoseconds from the start, then bytes. What was not measured is NaN, which gnuplot leaves out.
pub fn data(process: &Process) -> String {
    let line = |point: &Point| {
        let values =
            SERIES[..3].iter().map(|(_, value)| value(point).map_or("NaN".to_owned(), |bytes| bytes.to_string()));
        format!("{} {}\n", point.time_ns, values.collect::<Vec<_>>().join(" "))
    };
    "ts heap stack kmem\n".to_owned() + &process.timeline.iter().map(line).collect::<String>()
}

pub fn png(process: &Process) -> Result<Vec<u8>> {
    plotters::style::register_font(FONT, FontStyle::Normal, dejavu::sans::regular())
        .map_err(|_| anyhow!("the built-in font is damaged"))?;
    let mut pixels = vec![0; (SIZE.0 * SIZE.1 * 3) as usize];
    plot(process, &mut pixels).map_err(|error| anyhow!("cannot draw the timeline: {error}"))?;
    let mut file = Vec::new();
    let mut encoder = png::Encoder::new(&mut file, SIZE.0, SIZE.1);
    encoder.set_color(png::ColorType::Rgb);
    encoder.set_compression(png::Compression::Fast);
    encoder.write_header()?.write_image_data(&pixels)?;
    Ok(file)
}

fn plot(process: &Process, pixels: &mut [u8]) -> Result<(), Box<dyn std::error::Error>> {
    let (points, seconds) = (&process.timeline, |point: &Point| point.time_ns as f64 / 1e9);
    let highest = |value: fn(&Point) -> Option<u64>| points.iter().filter_map(value).max();
    let top = SERIES.iter().filter_map(|&(_, value)| highest(value)).max().unwrap_or(0).max(1 << 10);
    let (unit, unit_bytes) = [("GiB", 1u64 << 30), ("MiB", 1 << 20)]
        .into_iter()
        .find(|&(_, bytes)| top >= 2 * bytes)
        .unwrap_or(("KiB", 1 << 10));
    let scaled = |bytes: u64| bytes as f64 / unit_bytes as f64;
    let (start, end) =
        points.iter().map(seconds).fold((f64::MAX, 0.0f64), |(start, end), time| (start.min(time), end.max(time)));

    let area = BitMapBackend::with_buffer(pixels, SIZE).into_drawing_area();
    area.fill(&WHITE)?;
    let mut chart = ChartBuilder::on(&area)
        .caption(format!("Memory of {} (pid {})", clipped(&process.name, 40), process.pid), (FONT, 22))
        .margin(16)
        .x_label_area_size(44)
        .y_label_area_size(64)
        .build_cartesian_2d(start..end.max(start * 1.000_001 + 0.01), 0.0..scaled(top) * 1.3)?;
    chart
        .configure_mesh()
        .light_line_style(TRANSPARENT)
        .label_style((FONT, 15))
        .x_desc("seconds from the start")
        .y_desc(unit)
        .draw()?;
    for ((_, value), (meaning, color, width)) in SERIES.into_iter().zip(STYLES) {
        let style = color.stroke_width(width);
        let most =
            highest(value).map_or("not measured".to_owned(), |bytes| format!("at most {}", amount(bytes, Unit::Bytes)));
        let line = points.iter().filter_map(|point| Some((seconds(point), scaled(value(point)?))));
        let series = chart.draw_series(LineSeries::new(line, style))?.label(format!("{meaning}: {most}"));
        series.legend(move |(x, y)| PathElement::new([(x, y), (x + 20, y)], style));
    }
    let mut legend = chart.configure_series_labels();
    legend
        .position(SeriesLabelPosition::UpperLeft)
        .label_font((FONT, 15))
        .background_style(WHITE.mix(0.9))
        .border_style(BLACK.mix(0.3))
        .draw()?;
    Ok(area.present()?)
}

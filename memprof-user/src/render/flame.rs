//! Flame graphs as SVG, in inferno's layout.

use std::fmt::{self, Write};
use std::hash::BuildHasher;
use std::io;

use html_escape::encode_text;
use inferno::flamegraph::color::{BackgroundColor, Color};
use inferno::flamegraph::{Options, TextTruncateDirection, from_lines};

use super::text::{amount, clipped, printable};
use crate::analysis::tree::{Label, Role, Tree};
use crate::model::{self, Event, Kind, Recording, Unit};

/// Frames narrower than one part in this many are left out. Their share stays in their parent.
const NARROWEST: u64 = 10_000;
/// inferno's layout: where the highest frame is, in pixels, and the height of each.
const TOP: usize = 61;
const ROW: usize = 16;
/// For viewers that run no script. The script fits each name itself.
const CHARACTERS_ACROSS: f64 = 160.0;
/// One thin tower can make a graph several screens high, with next to nothing on the first.
const SHOW_ROOT: &str = "<script>addEventListener('load', () => scrollTo(0, 1e9))</script>";

pub const GREY: Color = Color { r: 200, g: 200, b: 200 };

/// A tree, and how to draw it.
pub struct Graph<'a> {
    pub tree: &'a Tree,
    /// By node, with its children's.
    pub widths: Vec<u64>,
    pub event: &'a Event,
    pub title: String,
    pub subtitle: String,
    /// SVG elements to draw at the top left.
    pub legend: String,
}

/// One event's graph, coloured by the kind of code.
pub fn of_event(recording: &Recording, event: u32, by_thread: bool) -> io::Result<String> {
    let (tree, event) = (Tree::build(&[(recording, event)], by_thread), &recording.events[event as usize]);
    let total = amount(tree.nodes[0].total[0].value, event.unit);
    let graph = Graph {
        tree: &tree,
        widths: tree.totals(0),
        event,
        title: title(&format!("{} ({total})", event.name), recording),
        subtitle: format!(
            "Width is {}; callers are below. Orange: kernel. Teal: inlined. Green: script.",
            meaning(event)
        ),
        legend: String::new(),
    };
    graph.draw(|node| (String::new(), color_of(tree.label(&tree.nodes[node]))))
}

pub fn title(what: &str, recording: &Recording) -> String {
    if recording.run.target.is_empty() {
        what.to_owned()
    } else {
        format!("{what}: {}", clipped(&recording.run.target, 36))
    }
}

pub fn meaning(event: &Event) -> String {
    match event.name.as_str() {
        model::CPU => "time on a CPU".to_owned(),
        model::OFF_CPU => "time spent blocked".to_owned(),
        model::PAGE_ALLOC => "bytes of pages allocated, at first touch".to_owned(),
        model::PAGE_FREE => "bytes of pages freed".to_owned(),
        model::PAGE_LIVE => "bytes of pages held at the end, by whoever first touched them".to_owned(),
        model::PAGE_PEAK => "bytes of pages held at the peak, by whoever first touched them".to_owned(),
        model::HEAP_ALLOC => "bytes allocated on the heap".to_owned(),
        model::HEAP_LIVE => "bytes of the heap never freed".to_owned(),
        model::HEAP_PEAK => "bytes of the heap in use at the peak".to_owned(),
        model::HEAP_ALLOC_OBJECTS => "blocks allocated on the heap".to_owned(),
        model::HEAP_LIVE_OBJECTS => "blocks of the heap never freed".to_owned(),
        model::HEAP_PEAK_OBJECTS => "blocks of the heap in use at the peak".to_owned(),
        name => name.to_owned(),
    }
}

/// The kind of code gives the hue. The name gives the shade, so that a function looks the same in every graph.
fn color_of(label: &Label) -> Color {
    let shade = (rustc_hash::FxBuildHasher.hash_one(&label.name) % 40) as u8;
    let (r, g, b) = match label.role {
        Role::Task => (190, 200, 215),
        Role::Marker => return GREY,
        Role::Inlined => (95 + shade, 195 + shade / 2, 195 + shade / 2),
        Role::Function(Kind::Kernel) => (250, 155 + shade, 55 + shade),
        Role::Function(Kind::Script) => (115 + shade, 200 + shade / 2, 105 + shade),
        Role::Function(Kind::Unnamed) => (215 + shade / 2, 160 + shade, 155 + shade),
        Role::Function(Kind::Native) => (240, 105 + shade, 95 + shade),
    };
    Color { r, g, b }
}

impl Graph<'_> {
    /// `style` gives each node its colour, and what to put before its name.
    pub fn draw(self, style: impl Fn(usize) -> (String, Color)) -> io::Result<String> {
        let whole = self.widths[0].max(1);
        let order = self.tree.in_order(|index| self.widths[index] > whole / NARROWEST);
        let deepest = order.iter().map(|&(_, depth)| depth).max().unwrap_or(0).max(1);
        let unit = encode_text(&printable(match self.event.unit {
            Unit::Nanoseconds => "ns",
            Unit::Bytes => "bytes",
            Unit::Events => &self.event.name,
        }))
        // inferno's script takes the last parenthesis to start the figures.
        .replace('(', "[");
        let mut svg = self.surroundings(deepest)?;
        svg.reserve(order.len() * 256);
        // For each depth, where its next frame starts.
        let mut starts = vec![0; deepest + 2];
        for (index, depth) in order {
            let (node, start, width) = (&self.tree.nodes[index], starts[depth], self.widths[index]);
            (starts[depth], starts[depth + 1]) = (start + width, start);
            let (mut name, Color { r, g, b }) = style(index);
            name += &printable(&self.tree.label(node).name);
            let (left, share, y) = (Percent(start, whole), Percent(width, whole), TOP + ROW * (deepest - depth));
            let fits = (width as f64 / whole as f64 * CHARACTERS_ACROSS) as usize;
            let (title, text) = (encode_text(&name), if fits < 3 { String::new() } else { clipped(&name, fits) });
            let (text, text_y) = (encode_text(&text), y + 11);
            write!(
                svg,
                r#"<g><title>{title} ({width} {unit}, {share})</title><rect x="{left}" y="{y}" width="{share}" height="15" fill="rgb({r},{g},{b})" fg:x="{start}" fg:w="{width}"/><text x="{left}" y="{text_y}">{text}</text></g>"#
            )
            .map_err(io::Error::other)?;
        }
        svg.extend(["</svg>", &self.legend, SHOW_ROOT, "</svg>\n"]);
        Ok(svg)
    }

    /// All that comes before the first frame: the titles, the controls, and inferno's script for zoom and search.
    /// The frames are not left to inferno, which would have to parse and merge the tree again from text.
    fn surroundings(&self, depth: usize) -> io::Result<String> {
        let mut options = Options::default();
        (options.title, options.subtitle) = (self.title.clone(), Some(self.subtitle.clone()));
        options.bgcolors = Some(BackgroundColor::Flat(Color { r: 252, g: 252, b: 250 }));
        options.text_truncate_direction = TextTruncateDirection::Right;
        let (stack, mut svg) = (format!("{} {}", vec!["f"; depth].join(";"), self.widths[0].max(1)), Vec::new());
        from_lines(&mut options, [stack.as_str()], &mut svg)?;
        let svg = String::from_utf8_lossy(&svg);
        let (before, _) = svg.split_once("<g><title>").ok_or_else(|| io::Error::other("inferno drew no frames"))?;
        Ok(before.to_owned())
    }
}

/// A part of a whole, to four places. Floats would take a quarter of the time to draw.
struct Percent(u64, u64);

impl fmt::Display for Percent {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let millionths = (self.0 as f64 / self.1 as f64 * 1e6).round() as u32;
        write!(formatter, "{}.{:04}%", millionths / 10_000, millionths % 10_000)
    }
}

//! Flame graphs as SVG, drawn by inferno.

use std::collections::HashMap;
use std::hash::BuildHasher;
use std::io;

use inferno::flamegraph::color::{BackgroundColor, Color, PaletteMap};
use inferno::flamegraph::{Options, TextTruncateDirection, from_lines};

use super::folded::{each_line, suffix};
use super::text::{amount, clipped, printable};
use crate::analysis::tree::{Label, Node, Role, Tree};
use crate::model::{self, Event, Kind, Recording, Unit};

/// Frames narrower than one part in this many are left out. Their share stays in their parent.
const NARROWEST: u64 = 10_000;
/// inferno splits frames at semicolons, so those in names travel as this private-use character.
const SEMICOLON: &str = "\u{f003b}";
/// inferno hides this mark. It keeps a name that ends in a number from being read as a value.
const END_OF_NAME: &str = "_[w]";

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
    graph.draw(|node| (String::new(), color_of(tree.label(node))))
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
    /// `style` gives each frame its colour, and what to put before its name. Frames that read alike must look alike.
    pub fn draw(self, style: impl Fn(&Node) -> (String, Color)) -> io::Result<String> {
        let (nodes, widths) = (&self.tree.nodes, &self.widths);
        let order = self.tree.in_order(|index| widths[index] > widths[0] / NARROWEST);
        let (mut palette, mut frames) = (PaletteMap::default(), HashMap::new());
        let mut own: HashMap<usize, u64> = order.iter().map(|&(index, _)| (index, widths[index])).collect();
        for &(index, _) in &order[1..] {
            let (node, label) = (&nodes[index], self.tree.label(&nodes[index]));
            let (prefix, color) = style(node);
            // A line that starts with a space or `#` would be trimmed or skipped.
            let guard = if label.name.starts_with(|c: char| c == '#' || c.is_whitespace()) { "\u{200b}" } else { "" };
            let end = Some(suffix(label.role)).filter(|suffix| !suffix.is_empty()).unwrap_or(END_OF_NAME);
            let frame = format!("{prefix}{guard}{}{end}", printable(&label.name).replace(';', SEMICOLON));
            palette.insert(&frame, color);
            frames.insert(index, frame);
            own.entry(node.parent).and_modify(|own| *own = own.saturating_sub(widths[index]));
        }
        palette.insert("", style(&nodes[0]).1);
        let mut lines = Vec::new();
        each_line(
            &order,
            |index| &frames[&index],
            |index, path| {
                lines.extend((own[&index] > 0).then(|| format!("{path} {}", own[&index])));
                Ok(())
            },
        )?;
        if own[&0] > 0 {
            palette.insert(format!("[narrow frames]{END_OF_NAME}"), GREY);
            lines.push(format!("[narrow frames]{END_OF_NAME} {}", own[&0]));
        }

        let mut options = Options::default();
        (options.title, options.subtitle) = (self.title, Some(self.subtitle));
        options.count_name = match self.event.unit {
            Unit::Nanoseconds => "ns".to_owned(),
            Unit::Bytes => "bytes".to_owned(),
            Unit::Events => self.event.name.clone(),
        };
        options.palette_map = Some(&mut palette);
        options.bgcolors = Some(BackgroundColor::Flat(Color { r: 252, g: 252, b: 250 }));
        options.text_truncate_direction = TextTruncateDirection::Right;
        options.min_width = 0.0;
        let mut svg = Vec::new();
        from_lines(&mut options, lines.iter().map(String::as_str), &mut svg)?;
        let svg = String::from_utf8_lossy(&svg).replace(SEMICOLON, ";");
        Ok(format!("{}{}</svg>\n", svg.strip_suffix("</svg>").unwrap_or(&svg), self.legend))
    }
}

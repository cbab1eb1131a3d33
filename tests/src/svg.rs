//! Reads a flame graph back.

#[derive(Clone, Debug)]
pub struct SvgFrame {
    pub name: String,
    /// The figure in brackets before the name, in a ratio graph.
    pub figure: Option<f64>,
    pub width: f64,
    pub color: [u8; 3],
}

#[derive(Debug)]
pub struct Svg {
    pub title: String,
    pub subtitle: String,
    pub legend: Vec<String>,
    pub frames: Vec<SvgFrame>,
}

impl Svg {
    /// Fails unless it is well-formed XML.
    pub fn parse(text: &str) -> Self {
        let options = roxmltree::ParsingOptions { allow_dtd: true, ..Default::default() };
        let document = roxmltree::Document::parse_with_options(text, options).unwrap();
        let by_id = |id| document.descendants().find(|node| node.attribute("id") == Some(id));
        let text_of = |id| by_id(id).and_then(|node| node.text()).unwrap_or_default().to_owned();
        let legend = by_id("legend")
            .iter()
            .flat_map(|legend| legend.children())
            .filter_map(|node| node.text())
            .map(str::to_owned)
            .collect();
        let frames = by_id("frames").unwrap().children().filter(|node| node.is_element()).map(frame).collect();
        Self { title: text_of("title"), subtitle: text_of("subtitle"), legend, frames }
    }

    /// The widest frame of this name.
    #[track_caller]
    pub fn frame(&self, name: &str) -> &SvgFrame {
        let named = self.frames.iter().filter(|frame| frame.name == name);
        named.max_by(|a, b| a.width.total_cmp(&b.width)).unwrap_or_else(|| panic!("no frame {name} in {self:?}"))
    }
}

fn frame(group: roxmltree::Node<'_, '_>) -> SvgFrame {
    let child = |name| group.children().find(|node| node.has_tag_name(name)).unwrap();
    let label = child("title").text().unwrap().rsplit_once(" (").unwrap().0;
    let number = |text: &str| match text.split_at(text.len().saturating_sub(1)) {
        (digits, "k") => digits.parse().ok().map(|value: f64| value * 1e3),
        (digits, "M") => digits.parse().ok().map(|value: f64| value * 1e6),
        _ => text.parse().ok(),
    };
    let with_figure = label
        .strip_prefix('[')
        .and_then(|rest| rest.split_once("] "))
        .and_then(|(text, name)| Some((number(text)?, name)));
    let fill = child("rect").attribute("fill").unwrap();
    let channels: Vec<u8> =
        fill.split(|c: char| !c.is_ascii_digit()).filter_map(|channel| channel.parse().ok()).collect();
    SvgFrame {
        name: with_figure.map_or(label, |(_, name)| name).to_owned(),
        figure: with_figure.map(|(figure, _)| figure),
        width: child("rect").attribute("width").unwrap().trim_end_matches('%').parse::<f64>().unwrap() / 100.0,
        color: channels.try_into().unwrap(),
    }
}

impl SvgFrame {
    pub fn is_blue(&self) -> bool {
        self.color[2] > 220 && self.color[0] < 130
    }

    pub fn is_red(&self) -> bool {
        self.color[0] > 220 && self.color[1] < 130
    }

    pub fn is_grey(&self) -> bool {
        self.color == [self.color[0]; 3]
    }
}

//! `index.html`: the summary, with every graph below it.

use html_escape::encode_text;

use crate::model::Recording;

/// `graphs` are the file names of the SVGs beside it.
pub fn page(recording: &Recording, summary: &str, graphs: &[&str]) -> String {
    let graph = |name: &&str| {
        format!(
            r#"<h2><a href="{name}">{name}</a></h2><object data="{name}" type="image/svg+xml" width="100%"></object>"#
        )
    };
    format!(
        "<!doctype html>\n<html lang=\"en\"><meta charset=\"utf-8\"><title>memprof: {}</title>\n<pre>{}</pre>\n{}\n</html>\n",
        encode_text(&recording.run.target),
        encode_text(summary),
        graphs.iter().map(graph).collect::<Vec<_>>().join("\n"),
    )
}

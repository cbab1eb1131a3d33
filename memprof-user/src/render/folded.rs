//! Folded stacks: `process;root;...;leaf VALUE`.

use std::io::{self, Write};

use super::text::printable;
use crate::analysis::tree::{Label, Role, Tree};
use crate::model::Kind;

/// What marks a frame's kind, in the convention of the flame graph tools.
pub fn suffix(role: Role) -> &'static str {
    match role {
        Role::Function(Kind::Kernel) => "_[k]",
        Role::Function(Kind::Script) => "_[j]",
        Role::Inlined => "_[i]",
        _ => "",
    }
}

fn frame(label: &Label) -> String {
    let name = if label.name.trim().is_empty() { "[unnamed]" } else { &label.name };
    printable(name).replace(';', ":") + suffix(label.role)
}

pub fn write(tree: &Tree, out: &mut dyn Write) -> io::Result<()> {
    let frames: Vec<_> = tree.labels().map(frame).collect();
    let order = tree.in_order(|_| true);
    each_line(
        &order,
        |node| &frames[tree.nodes[node].label as usize],
        |node, path| match tree.nodes[node].own[0].value {
            0 => Ok(()),
            value => writeln!(out, "{path} {value}"),
        },
    )
}

/// Calls `line` with each node of [`Tree::in_order`] below the root, and with its frames joined by semicolons.
pub(super) fn each_line<'a>(
    order: &[(usize, usize)],
    frame_of: impl Fn(usize) -> &'a str,
    mut line: impl FnMut(usize, &str) -> io::Result<()>,
) -> io::Result<()> {
    let (mut path, mut lengths) = (String::new(), vec![0]);
    for &(node, depth) in &order[1..] {
        lengths.truncate(depth);
        path.truncate(lengths[depth - 1]);
        if depth > 1 {
            path.push(';');
        }
        path.push_str(frame_of(node));
        lengths.push(path.len());
        line(node, &path)?;
    }
    Ok(())
}

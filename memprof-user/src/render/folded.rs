//! Folded stacks: `process;root;...;leaf VALUE`.

use std::io::{self, Write};

use super::text::printable;
use crate::analysis::tree::{Label, Role, Tree};
use crate::model::Kind;

/// What marks a frame's kind, in the convention of the flame graph tools.
fn suffix(role: Role) -> &'static str {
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
    let (mut path, mut lengths) = (String::new(), vec![0]);
    for &(index, depth) in &tree.in_order(|_| true)[1..] {
        let node = &tree.nodes[index];
        lengths.truncate(depth);
        path.truncate(lengths[depth - 1]);
        if depth > 1 {
            path.push(';');
        }
        path.push_str(&frames[node.label as usize]);
        lengths.push(path.len());
        if node.own[0].value > 0 {
            writeln!(out, "{path} {}", node.own[0].value)?;
        }
    }
    Ok(())
}

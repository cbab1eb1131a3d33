//! The call tree behind every graph: the stacks of one or two events, merged by name.

use indexmap::IndexSet;
use rustc_hash::FxHashMap;

use super::{Weight, sum_by};
use crate::model::{Kind, Recording};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Role {
    /// A process or a thread.
    Task,
    /// `[incomplete]` and its like.
    Marker,
    Function(Kind),
    Inlined,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Label {
    pub name: String,
    pub role: Role,
}

#[derive(Clone, Debug)]
pub struct Node {
    pub parent: usize,
    pub label: u32,
    /// For each side, what ends here and what passes through here.
    pub own: [Weight; 2],
    pub total: [Weight; 2],
}

/// Node 0 is the root, and every node comes after its parent.
pub struct Tree {
    pub nodes: Vec<Node>,
    labels: IndexSet<Label>,
    children: FxHashMap<(u32, u32), u32>,
}

impl Tree {
    /// Each side is an event of a recording. With `by_thread`, a frame for the thread follows the process.
    pub fn build(sides: &[(&Recording, u32)], by_thread: bool) -> Self {
        let mut tree = Self { nodes: Vec::new(), labels: IndexSet::new(), children: FxHashMap::default() };
        let label = tree.label_of("all", Role::Task);
        tree.nodes.push(Node { parent: 0, label, own: Default::default(), total: Default::default() });
        for (side, &(recording, event)) in sides.iter().enumerate() {
            tree.add(side, recording, event, by_thread);
        }
        for index in (0..tree.nodes.len()).rev() {
            for side in 0..2 {
                let node = &mut tree.nodes[index];
                node.total[side] += node.own[side];
                let (parent, total) = (node.parent, node.total[side]);
                if index > 0 {
                    tree.nodes[parent].total[side] += total;
                }
            }
        }
        tree
    }

    fn add(&mut self, side: usize, recording: &Recording, event: u32, by_thread: bool) {
        let mut task_nodes = vec![None; recording.tasks.len()];
        let sums = sum_by(recording, event, |sample| {
            let node = task_nodes[sample.task as usize]
                .get_or_insert_with(|| self.task_node(recording, sample.task, by_thread));
            (*node, sample.stack)
        });
        let mut labels = vec![[None; 2]; recording.functions.len()];
        for ((mut node, stack), weight) in sums {
            for marker in recording.stacks[stack as usize].markers() {
                let label = self.label_of(marker, Role::Marker);
                node = self.child(node, label);
            }
            for (frame, inlined) in recording.frames(stack) {
                let label = *labels[frame.function as usize][usize::from(inlined)].get_or_insert_with(|| {
                    let function = &recording.functions[frame.function as usize];
                    self.label_of(&function.name, if inlined { Role::Inlined } else { Role::Function(function.kind) })
                });
                node = self.child(node, label);
            }
            self.nodes[node].own[side] += weight;
        }
    }

    fn task_node(&mut self, recording: &Recording, task: u32, by_thread: bool) -> usize {
        let task = &recording.tasks[task as usize];
        if task.process.is_none() {
            return 0;
        }
        let label = self.label_of(&task.process_name, Role::Task);
        let process = self.child(0, label);
        if !by_thread {
            return process;
        }
        let label = self.label_of(&format!("{}/{}", task.thread_name, task.tid), Role::Task);
        self.child(process, label)
    }

    fn label_of(&mut self, name: &str, role: Role) -> u32 {
        self.labels.insert_full(Label { name: name.to_owned(), role }).0 as u32
    }

    fn child(&mut self, parent: usize, label: u32) -> usize {
        *self.children.entry((parent as u32, label)).or_insert_with(|| {
            self.nodes.push(Node { parent, label, own: Default::default(), total: Default::default() });
            self.nodes.len() as u32 - 1
        }) as usize
    }

    pub fn labels(&self) -> impl Iterator<Item = &Label> {
        self.labels.iter()
    }

    pub fn label(&self, node: &Node) -> &Label {
        &self.labels[node.label as usize]
    }

    /// The nodes that `keep` accepts, along with their ancestors, each with its depth: parents first, and siblings by name.
    pub fn in_order(&self, keep: impl Fn(&Node) -> bool) -> Vec<(usize, usize)> {
        let mut kept: Vec<usize> = (1..self.nodes.len()).filter(|&index| keep(&self.nodes[index])).collect();
        kept.sort_unstable_by_key(|&index| (self.nodes[index].parent, self.label(&self.nodes[index])));
        let (mut order, mut pending) = (Vec::new(), vec![(0, 0)]);
        while let Some((index, depth)) = pending.pop() {
            order.push((index, depth));
            let first = kept.partition_point(|&child| self.nodes[child].parent < index);
            let count = kept[first..].iter().take_while(|&&child| self.nodes[child].parent == index).count();
            pending.extend(kept[first..first + count].iter().rev().map(|&child| (child, depth + 1)));
        }
        order
    }
}

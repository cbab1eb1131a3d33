//! The call tree behind every graph: the stacks of one or two events, merged by name.

use indexmap::IndexSet;
use rustc_hash::FxHashMap;

use super::swings::{Between, Swing};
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
    /// Set if only one side is another tool's file, which does not say what role each frame has.
    by_name_alone: Option<FxHashMap<String, u32>>,
    /// By node, the label and the index of its first child, or zeros. Most nodes have no other.
    first_children: Vec<(u32, u32)>,
    other_children: FxHashMap<(u32, u32), u32>,
}

impl Tree {
    /// Each side is an event of a recording. With `by_thread`, a frame for the thread follows the process.
    pub fn build(sides: &[(&Recording, u32)], by_thread: bool) -> Self {
        let mut tree = Self::new();
        tree.by_name_alone =
            matches!(sides, [(a, _), (b, _)] if a.run.is_imported != b.run.is_imported).then(FxHashMap::default);
        for (side, &(recording, event)) in sides.iter().enumerate() {
            let mut walker = Walker::new(recording, by_thread);
            for ((node, stack), weight) in
                sum_by(recording, event, |sample| (walker.task_node(&mut tree, sample.task), sample.stack))
            {
                let leaf = walker.leaf(&mut tree, node, stack);
                tree.nodes[leaf].own[side] += weight;
            }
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

    /// A tree without weights, and the node at which each task and stack ends.
    pub fn of_all_samples(recording: &Recording, by_thread: bool) -> (Self, FxHashMap<(u32, u32), usize>) {
        let (mut tree, mut walker, mut leaves) = (Self::new(), Walker::new(recording, by_thread), FxHashMap::default());
        for sample in recording.samples.iter().chain(&recording.history) {
            leaves.entry((sample.task, sample.stack)).or_insert_with(|| {
                let node = walker.task_node(&mut tree, sample.task);
                walker.leaf(&mut tree, node, sample.stack)
            });
        }
        (tree, leaves)
    }

    /// By node, the swing of all that passes through it. Stacks that were there only in between become nodes too.
    pub fn swings(&mut self, between: &Between<'_>, by_thread: bool) -> FxHashMap<usize, Swing> {
        let mut walker = Walker::new(between.recording, by_thread);
        between.swings(|held| {
            let node = walker.task_node(self, held.task);
            let leaf = walker.leaf(self, node, held.stack);
            std::iter::successors(Some(leaf), |&node| (node != 0).then(|| self.nodes[node].parent)).collect()
        })
    }

    fn new() -> Self {
        let mut tree = Self {
            nodes: Vec::new(),
            labels: IndexSet::new(),
            by_name_alone: None,
            first_children: vec![(0, 0)],
            other_children: FxHashMap::default(),
        };
        let label = tree.label_of("all", Role::Task);
        tree.nodes.push(Node { parent: 0, label, own: Default::default(), total: Default::default() });
        tree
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
        let label = self.labels.insert_full(Label { name: name.to_owned(), role }).0 as u32;
        self.by_name_alone.as_mut().map_or(label, |labels| *labels.entry(name.to_owned()).or_insert(label))
    }

    fn child(&mut self, parent: usize, label: u32) -> usize {
        let (new, first) = (self.nodes.len() as u32, &mut self.first_children[parent]);
        if first.1 == 0 {
            *first = (label, new);
        }
        let child =
            if first.0 == label { first.1 } else { *self.other_children.entry((parent as u32, label)).or_insert(new) };
        if child == new {
            self.nodes.push(Node { parent, label, own: Default::default(), total: Default::default() });
            self.first_children.push((0, 0));
        }
        child as usize
    }

    /// By node, all that passes through it on one side.
    pub fn totals(&self, side: usize) -> Vec<u64> {
        self.nodes.iter().map(|node| node.total[side].value).collect()
    }

    pub fn labels(&self) -> impl Iterator<Item = &Label> {
        self.labels.iter()
    }

    pub fn label(&self, node: &Node) -> &Label {
        &self.labels[node.label as usize]
    }

    /// The nodes that `keep` accepts, along with their ancestors, each with its depth: parents first, and siblings by name.
    pub fn in_order(&self, keep: impl Fn(usize) -> bool) -> Vec<(usize, usize)> {
        let mut kept: Vec<usize> = (1..self.nodes.len()).filter(|&index| keep(index)).collect();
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

/// Finds one recording's stacks in a tree, and adds those that are missing.
struct Walker<'a> {
    recording: &'a Recording,
    by_thread: bool,
    task_nodes: Vec<Option<usize>>,
    /// By function, and by whether it is inlined.
    labels: Vec<[Option<u32>; 2]>,
}

impl<'a> Walker<'a> {
    fn new(recording: &'a Recording, by_thread: bool) -> Self {
        Self {
            recording,
            by_thread,
            task_nodes: vec![None; recording.tasks.len()],
            labels: vec![[None; 2]; recording.functions.len()],
        }
    }

    fn task_node(&mut self, tree: &mut Tree, task: u32) -> usize {
        *self.task_nodes[task as usize].get_or_insert_with(|| tree.task_node(self.recording, task, self.by_thread))
    }

    fn leaf(&mut self, tree: &mut Tree, mut node: usize, stack: u32) -> usize {
        for marker in self.recording.stacks[stack as usize].markers() {
            let label = tree.label_of(marker, Role::Marker);
            node = tree.child(node, label);
        }
        for (frame, inlined) in self.recording.frames(stack) {
            let label = *self.labels[frame.function as usize][usize::from(inlined)].get_or_insert_with(|| {
                let function = &self.recording.functions[frame.function as usize];
                tree.label_of(&function.name, if inlined { Role::Inlined } else { Role::Function(function.kind) })
            });
            node = tree.child(node, label);
        }
        node
    }
}

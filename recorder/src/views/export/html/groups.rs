//! The page's tree of boxes, and its groups: the samples that end in one box, count for one function and
//! have one *owner*, which is their thread, state and labels.

use std::collections::BTreeMap;
use std::io::{self, Write};

use foldhash::HashMap;
use serde_json::{Value, json};

use super::Numbers;
use super::history::History;
use crate::filter::{self, label};
use crate::format::{Pid, Tid, labels};
use crate::profile::histogram::Weight;
use crate::profile::intern::Interner;
use crate::profile::labels::Labels;
use crate::text::printable;
use crate::views::export::folded::{FoldedLines, Kind, Name};
use crate::views::export::tree::{Tree, colour};

/// It bounds the page's size and the time to redraw it.
const MAX_BOXES: usize = 100_000;

/// Builds the tree, raising the threshold for a box until there are at most `MAX_BOXES`. A box can
/// reach the threshold by its number of samples or by its period.
pub fn tree(lines: &FoldedLines, mean_period: u64) -> Tree {
    let mut threshold = (lines.profile.buckets().count() / (2 * MAX_BOXES)) as u64;
    loop {
        let is_wide = |it: Weight| it.samples >= threshold || it.period / mean_period >= threshold;
        match Tree::grow(lines, is_wide, MAX_BOXES) {
            Some(tree) => return tree,
            None => threshold = threshold.max(1).saturating_mul(3),
        }
    }
}

pub struct Groups {
    /// The group of each of [`History::sources`].
    pub of_source: Vec<u32>,
    /// The names, threads, processes and labels that the groups refer to.
    pub facts: Value,
}

impl Groups {
    /// Writes the boxes, the owners and the groups. Stacks that continue past their last box get a
    /// `[rare stacks]` box.
    pub fn write(
        out: &mut Numbers<impl Write>,
        mut tree: Tree,
        lines: &FoldedLines,
        history: &History,
    ) -> io::Result<Self> {
        let profile = lines.profile;
        let rare_name = Name { text: "[rare stacks]".into(), kind: Kind::Gap };
        let mut names = Interner::default();
        let named = tree.nodes[1..]
            .iter()
            .map(|it| [it.parent as u32, names.intern(lines.names.get(it.name))]);
        let mut boxes = Vec::from_iter(named);
        let mut rare = HashMap::default();
        for (node, _) in tree.ends.iter_mut().filter(|end| end.1) {
            *node = *rare.entry(*node).or_insert_with(|| {
                boxes.push([*node, names.intern(&rare_name)]);
                boxes.len() as u32
            });
        }
        let mut threads = Interner::default();
        let mut thread_names = HashMap::default();
        let mut sets = Interner::default();
        let mut owners = Interner::default();
        let mut groups = Interner::default();
        let of_source = Vec::from_iter(history.sources.values().iter().map(|source| {
            let bucket = profile.bucket(source.bucket);
            let thread = (bucket.context.pid, bucket.context.tid);
            thread_names.insert(thread, profile.machine.comm(bucket.context.comm));
            let owner = owners.intern([
                threads.intern(thread),
                source.state as u32,
                sets.intern(source.labels),
            ]);
            let leaf = names.intern(lines.names.get(lines.name_of(bucket.leaf)));
            groups.intern([tree.ends[source.bucket as usize].0, leaf, owner])
        }));
        out.put_table(&boxes)?;
        out.put_table(owners.values())?;
        out.put_table(groups.values())?;

        let mut processes = BTreeMap::new();
        for &(pid, tid) in threads.values() {
            let of_machine = profile.machine.process_name(pid).map(|it| profile.machine.comm(it));
            let of_main = thread_names.get(&(pid, pid.main_thread())).copied();
            let name = of_main.or(of_machine).unwrap_or(thread_names[&(pid, tid)]);
            processes.entry(pid.0).or_insert_with(|| printable(name));
        }
        let name =
            |it: &&Name| json!([it.text, it.kind as u8, colour(it, false), colour(it, true)]);
        let thread = |it: &(Pid, Tid)| json!([it.0.0, it.1.0, printable(thread_names[it])]);
        let facts = json!({
            "names": Value::from_iter(names.values().iter().map(name)),
            "rareName": names.find(&&rare_name),
            "threads": Value::from_iter(threads.values().iter().map(thread)),
            "processes": Vec::from_iter(processes),
            "labels": labels(&history.labels, sets.values()),
        });
        Ok(Self { of_source, facts })
    }
}

/// For each label, its name, its values with the filter that selects each, and each set's value.
fn labels(labels: &Labels, sets: &[u32]) -> Value {
    let describe = |(column, name)| {
        let mut ids = Interner::default();
        let of_set = Vec::from_iter(sets.iter().map(|&set| ids.intern(labels.id(set, column))));
        let term = format!("{}{name}", label::PREFIX);
        let values = ids.values().iter().map(|&id| {
            let value = labels.value(id);
            let of_none = (value == labels::Value::None).then(|| format!("{term} !~ \"*\""));
            json!([
                value.shown(),
                value.text().map(|text| filter::equality(&term, &text)).or(of_none)
            ])
        });
        json!({ "name": name, "values": Value::from_iter(values), "ofSet": of_set })
    };
    labels.names().enumerate().map(describe).collect()
}

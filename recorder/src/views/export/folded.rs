//! Folded stacks: the `comm;root;...;leaf` lines that flame graphs are made from.
//!
//! Lines are never stored as text. Each name is looked up in the profile's interned stacks when it
//! is needed.

use std::io::Write;

use anyhow::Result;
use foldhash::HashMap;

use crate::format::record::Mode;
use crate::machine::CommId;
use crate::profile::collect::{Bucket, Context, Profile};
use crate::profile::frames::{Frame, FrameId, Function, UNDECIDED};
use crate::profile::intern::Interner;
use crate::profile::labels::LabelSet;
use crate::text::printable;

/// The root frame of a stack that was cut before it reached its entry point.
const CUT: &str = "[stack cut short]";

/// What a name in a picture stands for. The page's script has the same list.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Kind {
    User,
    Kernel,
    Inlined,
    /// A JIT-compiled or interpreted function.
    Runtime,
    /// A thread's name, or a label's value.
    Owner,
    /// How a thread waited.
    State,
    Waker,
    /// It stands for frames that are missing.
    Gap,
    Undecided,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Name {
    /// Escaped.
    pub text: String,
    pub kind: Kind,
}

pub type NameId = u32;

/// Each of a profile's buckets as `comm;root;...;leaf`, after the value of a label if one is drawn.
pub struct FoldedLines<'a> {
    pub profile: &'a Profile,
    pub names: Interner<Name>,
    /// Whether the lines run from the leaf to the thread.
    pub is_reversed: bool,
    of_frame: Vec<NameId>,
    of_comm: HashMap<CommId, NameId>,
    /// The frame below the thread's name for each set of labels. Empty if no label is drawn.
    of_labels: HashMap<LabelSet, NameId>,
    /// The id of [`CUT`], if cut stacks are marked.
    cut: Option<NameId>,
}

/// Escapes a name so that every reader of folded stacks sees one frame. Readers treat `;` as a
/// separator, a leading `#` as a comment and a trailing number as a weight.
fn as_frame(name: &[u8]) -> String {
    let mut frame = printable(name).trim().replace(';', ":");
    if let Some((at, space)) = frame.char_indices().rfind(|(_, c)| c.is_whitespace())
        && frame[at..].trim().chars().all(|c| c.is_ascii_digit() || c == '.')
    {
        frame.replace_range(at..at + space.len_utf8(), "_");
    }
    match frame.strip_prefix('#') {
        Some(rest) => format!("\\x23{rest}"),
        None if frame.is_empty() => "[unknown]".into(),
        None => frame,
    }
}

fn kind_of(profile: &Profile, frame: &Frame) -> Kind {
    match frame.function {
        _ if frame.is_waker => Kind::Waker,
        Function::Label(text) if profile.frames.text(text) == UNDECIDED.as_bytes() => {
            Kind::Undecided
        }
        Function::Label(_) if profile.frames.is_placeholder(frame) => Kind::User,
        Function::Label(_) => Kind::State,
        _ if frame.mode == Mode::Kernel => Kind::Kernel,
        Function::Inlined { .. } => Kind::Inlined,
        _ if frame.is_jit_or_interpreted(&profile.machine.symbols) => Kind::Runtime,
        _ => Kind::User,
    }
}

impl<'a> FoldedLines<'a> {
    pub fn for_pictures(profile: &'a Profile) -> Self {
        let function = |frame: &Frame| profile.frames.label(&profile.machine.symbols, frame).into();
        Self::renamed(profile, function, |thread| thread.into())
    }

    /// For a picture, with other names for functions and threads.
    pub fn renamed(
        profile: &'a Profile,
        function: impl Fn(&Frame) -> Vec<u8>,
        thread: impl Fn(&[u8]) -> Vec<u8>,
    ) -> Self {
        let name = |text: &[u8], kind| Name {
            text: if text.is_empty() { "[unknown]".into() } else { printable(text).into() },
            kind,
        };
        let mut lines = Self::new(profile, function, thread, name);
        lines.cut = Some(lines.names.intern(name(CUT.as_bytes(), Kind::Gap)));
        lines
    }

    fn new(
        profile: &'a Profile,
        function: impl Fn(&Frame) -> Vec<u8>,
        thread: impl Fn(&[u8]) -> Vec<u8>,
        name: impl Fn(&[u8], Kind) -> Name,
    ) -> Self {
        let mut names = Interner::default();
        let name_of = |frame: &Frame| names.intern(name(&function(frame), kind_of(profile, frame)));
        let of_frame = profile.frames.all().iter().map(name_of).collect();
        let mut of_comm = HashMap::default();
        let mut of_labels = HashMap::default();
        for &Context { comm, labels, .. } in profile.buckets().map(|bucket| bucket.context) {
            of_comm.entry(comm).or_insert_with(|| {
                names.intern(name(&thread(profile.machine.comm(comm)), Kind::Owner))
            });
            if !of_labels.contains_key(&labels)
                && let Some(root) = profile.labels.root_frame(labels)
            {
                of_labels.insert(labels, names.intern(name(root.as_bytes(), Kind::Owner)));
            }
        }
        Self { profile, names, is_reversed: false, of_frame, of_comm, of_labels, cut: None }
    }

    pub fn remove_label_roots(&mut self) {
        self.of_labels.clear();
    }

    pub fn name_of(&self, frame: FrameId) -> NameId {
        self.of_frame[frame as usize]
    }

    /// The name at `position` in a bucket's line, or `None` past its end.
    #[inline]
    pub fn name(&self, bucket: &Bucket, position: usize) -> Option<NameId> {
        let cut = if bucket.is_cut { self.cut } else { None };
        let roots = usize::from(!self.of_labels.is_empty());
        let last = roots + usize::from(cut.is_some()) + bucket.chain.len().max(1);
        let position = if self.is_reversed { last.checked_sub(position)? } else { position };
        let Some(position) = position.checked_sub(roots) else {
            return Some(self.of_labels[&bucket.context.labels]);
        };
        let frame = match position.checked_sub(1 + usize::from(cut.is_some())) {
            None if position == 0 => return Some(self.of_comm[&bucket.context.comm]),
            None => return cut,
            Some(0) if bucket.chain.is_empty() => bucket.leaf,
            Some(depth) => self.profile.stacks.frame(bucket.chain, depth)?,
        };
        Some(self.of_frame[frame as usize])
    }

    /// Each name's rank in text order, starting at 1. A name has two ranks: one for the end of a
    /// line, and one for when `;` follows it.
    fn ranks(&self) -> Vec<[u32; 2]> {
        let names = self.names.values();
        let text = |&(name, is_followed): &(usize, usize)| {
            names[name].text.bytes().chain((is_followed == 1).then_some(b';'))
        };
        let mut order: Vec<_> = (0..names.len()).flat_map(|name| [(name, 0), (name, 1)]).collect();
        order.sort_unstable_by(|a, b| text(a).cmp(text(b)));
        let mut ranks = vec![[0; 2]; names.len()];
        for (rank, (name, is_followed)) in (1..).zip(order) {
            ranks[name][is_followed] = rank;
        }
        ranks
    }

    /// Visits one bucket for each distinct line, in text order, with the line's total period.
    ///
    /// This is a radix sort. Each pass sorts by the ranks of as many names as fit in a `u64`.
    fn for_each_sorted(&self, mut visit: impl FnMut(&Bucket, u64) -> Result<()>) -> Result<()> {
        let ranks = self.ranks();
        let bits = (2 * ranks.len()).max(1).ilog2() + 1;
        let step = (u64::BITS / bits) as usize;
        let key = |bucket: &Bucket, from: usize| {
            let mut name = self.name(bucket, from);
            (from + 1..=from + step).fold(0u64, |key, next| {
                let this = name;
                name = self.name(bucket, next);
                let rank = this.map_or(0, |this| ranks[this as usize][usize::from(name.is_some())]);
                key << bits | u64::from(rank)
            })
        };
        let mut order: Vec<_> = (0..).zip(self.profile.buckets()).map(|(at, _)| (0, at)).collect();
        // Ranges of `order` that remain to be sorted, each with the number of leading names that
        // its lines share.
        let mut runs = vec![(0..order.len(), 0)];
        while let Some((range, from)) = runs.pop() {
            let run = &mut order[range.clone()];
            let Some(first) = run.first().map(|&(_, number)| self.profile.bucket(number)) else {
                continue;
            };
            if run.len() == 1 || from > 0 && self.name(&first, from).is_none() {
                let periods =
                    run.iter().map(|&(_, number)| self.profile.bucket(number).weight.period);
                visit(&first, periods.fold(0, u64::saturating_add))?;
                continue;
            }
            for (sorted_by, number) in &mut *run {
                *sorted_by = key(&self.profile.bucket(*number), from);
            }
            run.sort_unstable();
            let mut end = range.end;
            for part in run.chunk_by(|a, b| a.0 == b.0).rev() {
                runs.push((end - part.len()..end, from + step));
                end -= part.len();
            }
        }
        Ok(())
    }
}

pub fn write_folded(out: &mut impl Write, profile: &Profile) -> Result<()> {
    let function = |frame: &Frame| profile.frames.label(&profile.machine.symbols, frame).into();
    let name = |text: &[u8], _| Name { text: as_frame(text), kind: Kind::User };
    let lines = FoldedLines::new(profile, function, |thread| thread.into(), name);
    let mut frames = Vec::new();
    lines.for_each_sorted(|bucket, period| {
        if let Some(&root) = lines.of_labels.get(&bucket.context.labels) {
            write!(out, "{};", lines.names.get(root).text)?;
        }
        out.write_all(lines.names.get(lines.of_comm[&bucket.context.comm]).text.as_bytes())?;
        frames.extend(profile.frames_of(bucket));
        for frame in frames.drain(..).rev() {
            out.write_all(b";")?;
            out.write_all(lines.names.get(lines.of_frame[frame as usize]).text.as_bytes())?;
        }
        Ok(writeln!(out, " {period}")?)
    })
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;
    use crate::synthetic::profile_of;

    #[test]
    fn equal_lines_are_merged_and_all_are_in_the_order_of_their_text() {
        let mut rng = fastrand::Rng::with_seed(4);
        let names = ["f", "f2", "f", "g"];
        let mut stack = || {
            let shared = [0, 1, 40][rng.usize(..3)];
            let rest = Vec::from_iter((0..rng.usize(1..4)).map(|_| rng.usize(..names.len())));
            [vec![3; shared], rest].concat()
        };
        let stacks = Vec::from_iter((0..2000).map(|_| stack()));
        let mut expected = BTreeMap::<String, u64>::new();
        for stack in &stacks {
            let line = Vec::from_iter(stack.iter().map(|&function| names[function])).join(";");
            *expected.entry(line).or_default() += 1;
        }
        let mut out = Vec::new();
        write_folded(&mut out, &profile_of(&names, &stacks)).unwrap();
        let expected = expected.iter().map(|(line, weight)| format!("app;{line} {weight}\n"));
        assert_eq!(String::from_utf8(out).unwrap(), expected.collect::<String>());
    }

    #[test]
    fn awkward_names_stay_one_frame() {
        let cases: [(&[u8], &str); 5] = [
            (b"a;b", "a:b"),
            (b"pool 12", "pool_12"),
            (b"# x", r"\x23 x"),
            (b" ", "[unknown]"),
            (b"a\nb\xff", r"a\x0ab\xff"),
        ];
        for (name, frame) in cases {
            assert_eq!(as_frame(name), frame);
        }
    }
}

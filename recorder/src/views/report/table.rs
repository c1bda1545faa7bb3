//! Groups one event's samples into rows by the sort keys.

use std::cmp::{Ordering, Reverse};

use foldhash::HashMap;

use super::{Layout, Options, SortKey, percent};
use crate::profile::collect::{Bucket, Context, Profile};
use crate::profile::frames::{Frame, FrameId, Function, TextId};
use crate::profile::histogram::Weight;
use crate::profile::intern::Interner;
use crate::symbols::DsoId;
use crate::text::printable;

/// What the samples of a row have in common. What is not sorted by is `None`.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Key<'a> {
    comm: Option<&'a [u8]>,
    thread: Option<i32>,
    process: Option<i32>,
    dso: Option<&'a [u8]>,
    function: Option<(DsoId, Function)>,
    line: Option<TextId>,
    cpu: Option<u32>,
}

pub struct Row<'a> {
    /// Those of the row's latest samples, which stand for all of them.
    pub context: &'a Context,
    pub frame: Frame,
    pub own: Weight,
    /// The row's own weight and that of its callees.
    pub total: Weight,
    /// The parts of stacks that make up the row's call graph, leaf first.
    pub stacks: Vec<(&'a [FrameId], Weight)>,
    /// The most frames that any of its stacks has below it.
    height: usize,
    /// The last bucket that was added, so that recursion counts once.
    last_bucket: usize,
}

pub struct Table<'a> {
    /// Heaviest first.
    pub rows: Vec<Row<'a>>,
    /// All samples that were read, which percentages are of.
    pub whole: Weight,
    /// The samples whose own row passed the name filters.
    pub shown: Weight,
    pub has_children: bool,
}

struct Grouping<'a> {
    profile: &'a Profile,
    options: &'a Options,
    has_children: bool,
    callers_first: bool,
    keys: Interner<Key<'a>>,
    /// The row of each frame in each interned context. `None` if the name filters exclude it.
    rows_by_frame: HashMap<(*const Context, FrameId), Option<u32>>,
    rows: Vec<Row<'a>>,
}

impl<'a> Table<'a> {
    pub fn new(profile: &'a Profile, event: usize, options: &'a Options) -> Self {
        let buckets = || profile.buckets().filter(|bucket| bucket.context.event as usize == event);
        let has_children = options.children && buckets().any(|bucket| !bucket.chain.is_empty());
        let callers_first = options.graph.callers_first(has_children);
        let mut grouping = Grouping {
            profile,
            options,
            has_children,
            callers_first,
            keys: Interner::default(),
            rows_by_frame: HashMap::default(),
            rows: Vec::new(),
        };
        let (mut whole, mut shown) = (Weight::default(), Weight::default());
        for (number, bucket) in buckets().enumerate() {
            whole += bucket.weight;
            grouping.for_each_row(number, bucket, |row, _, is_own| {
                row.total += bucket.weight;
                if is_own {
                    row.own += bucket.weight;
                    shown += bucket.weight;
                }
            });
        }
        if options.graph.layout != Layout::None {
            grouping.rows.iter_mut().for_each(|row| row.last_bucket = usize::MAX);
            let threshold = options.graph.threshold.max(options.percent_limit);
            for (number, bucket) in
                buckets().enumerate().filter(|(_, bucket)| !bucket.chain.is_empty())
            {
                grouping.for_each_row(number, bucket, |row, stack, _| {
                    if percent(row.total.period, whole.period) >= threshold {
                        row.stacks.push((stack, bucket.weight));
                    }
                });
            }
        }
        let mut rows = grouping.rows;
        rows.retain(|row| percent(row.total.period, whole.period) >= options.percent_limit);
        // Among equals, callers come first.
        let rank = |row: &Row| (Reverse(row.total.period), row.own.period, Reverse(row.height));
        rows.sort_unstable_by(|a, b| {
            let by_keys =
                options.sort.iter().map(|&key| a.order(profile, key).cmp(&b.order(profile, key)));
            rank(a).cmp(&rank(b)).then_with(|| {
                by_keys.into_iter().find(|order| order.is_ne()).unwrap_or(Ordering::Equal)
            })
        });
        Self { rows, whole, shown, has_children }
    }
}

impl<'a> Grouping<'a> {
    /// Visits each row that a bucket counts for, once, with the part of the stack that the row's
    /// graph shows and with whether the samples are the row's own.
    fn for_each_row(
        &mut self,
        number: usize,
        bucket: Bucket<'a>,
        mut visit: impl FnMut(&mut Row<'a>, &'a [FrameId], bool),
    ) {
        let Bucket { context, leaf, chain, .. } = bucket;
        let callers = if self.has_children { chain } else { &[] };
        let callers_first = self.callers_first;
        let part =
            move |depth: usize| if callers_first { &chain[..=depth] } else { &chain[depth..] };
        let callers = callers.iter().enumerate().map(|(depth, &frame)| (frame, part(depth), false));
        let frames = [(leaf, chain, true)].into_iter().chain(callers);
        for (height, (frame, stack, is_own)) in frames.enumerate() {
            let Some(index) = self.row_of(context, frame) else { continue };
            let row = &mut self.rows[index as usize];
            if std::mem::replace(&mut row.last_bucket, number) != number {
                (row.context, row.height) = (context, row.height.max(height));
                visit(row, stack, is_own);
            }
        }
    }

    fn row_of(&mut self, context: &'a Context, id: FrameId) -> Option<u32> {
        if let Some(&known) = self.rows_by_frame.get(&(std::ptr::from_ref(context), id)) {
            return known;
        }
        let frame = *self.profile.frames.get(id);
        let row = Row {
            context,
            frame,
            own: Weight::default(),
            total: Weight::default(),
            stacks: Vec::new(),
            height: 0,
            last_bucket: usize::MAX,
        };
        let index = self.is_wanted(&row).then(|| self.keys.intern(self.key(context, &frame)));
        if index == Some(self.rows.len() as u32) {
            self.rows.push(row);
        }
        self.rows_by_frame.insert((context, id), index);
        index
    }

    fn key(&self, context: &Context, frame: &Frame) -> Key<'a> {
        let (machine, by) = (&self.profile.machine, |key| self.options.sorts_by(key));
        Key {
            comm: by(SortKey::Comm).then(|| machine.comm(context.comm)),
            thread: (by(SortKey::Pid) || by(SortKey::Tid)).then_some(context.tid.0),
            process: by(SortKey::Tgid).then_some(context.pid.0),
            dso: by(SortKey::Dso).then(|| &machine.symbols.dso(frame.dso).short_name[..]),
            function: by(SortKey::Sym).then_some((frame.dso, frame.function)),
            line: frame.line,
            cpu: context.cpu,
        }
    }

    fn is_wanted(&self, row: &Row) -> bool {
        let Options { comms, dsos, symbols, .. } = self.options;
        let path = &self.profile.machine.symbols.dso(row.frame.dso).description.path;
        let lists = |names: &[String], name: &dyn Fn() -> String| {
            names.is_empty() || names.contains(&name())
        };
        lists(comms, &|| row.comm(self.profile))
            && (lists(dsos, &|| row.dso(self.profile)) || lists(dsos, &|| printable(path).into()))
            && lists(symbols, &|| function_name(self.profile, &row.frame))
    }
}

/// The function's name, or its offset if it has none.
pub fn function_name(profile: &Profile, frame: &Frame) -> String {
    match (profile.frames.name(&profile.machine.symbols, frame.function), frame.function) {
        (_, Function::Unknown(0)) => "0000000000000000".into(),
        (_, Function::Unknown(offset)) => {
            let digits = (0..16)
                .rev()
                .map(|nibble| b"0123456789abcdef"[(offset >> (4 * nibble)) as usize & 15]);
            "0x".chars().chain(digits.map(char::from)).collect()
        }
        (name, _) => printable(&name.unwrap_or_default()).into(),
    }
}

pub fn inline_mark(frame: &Frame) -> &'static str {
    if matches!(frame.function, Function::Inlined { .. }) { " (inlined)" } else { "" }
}

impl Row<'_> {
    pub fn comm(&self, profile: &Profile) -> String {
        printable(profile.machine.comm(self.context.comm)).into()
    }

    pub fn dso(&self, profile: &Profile) -> String {
        printable(&profile.machine.symbols.dso(self.frame.dso).short_name).into()
    }

    /// What orders rows of equal weight by a key. It is much cheaper than the cell's text.
    fn order<'p>(&self, profile: &'p Profile, key: SortKey) -> (&'p [u8], u64) {
        let (machine, context) = (&profile.machine, self.context);
        match (key, self.frame.function) {
            (SortKey::Comm, _) => (machine.comm(context.comm), 0),
            (SortKey::Pid | SortKey::Tid, _) => (&[], context.tid.0 as u64),
            (SortKey::Tgid, _) => (&[], context.pid.0 as u64),
            (SortKey::Dso, _) => (&machine.symbols.dso(self.frame.dso).short_name, 0),
            (SortKey::Sym, Function::Symbol(symbol)) => (machine.symbols.raw_name(symbol), 0),
            (SortKey::Sym, Function::Inlined { name, .. }) => (profile.frames.text(name), 0),
            (SortKey::Sym, Function::Unknown(offset)) => (&[], offset),
            (SortKey::Srcline, _) => {
                (self.frame.line.map_or(&[], |line| profile.frames.text(line)), 0)
            }
            (SortKey::Cpu, _) => (&[], context.cpu.unwrap_or(0).into()),
        }
    }

    /// The row's text in a column.
    pub fn cell(&self, profile: &Profile, key: SortKey) -> String {
        match key {
            SortKey::Comm => self.comm(profile),
            SortKey::Pid | SortKey::Tid => {
                format!("{:7}:{}", self.context.tid.0, self.comm(profile))
            }
            SortKey::Tgid => format!("{:7}:{}", self.context.pid.0, self.comm(profile)),
            SortKey::Dso => self.dso(profile),
            SortKey::Sym => {
                let level =
                    ["[H] ", "[k] ", "[.] ", "[H] ", "[g] ", "[u] "][self.frame.mode as usize];
                [level, &function_name(profile, &self.frame), inline_mark(&self.frame)].concat()
            }
            SortKey::Srcline => {
                printable(self.frame.line.map_or(&[], |line| profile.frames.text(line))).into()
            }
            SortKey::Cpu => self.context.cpu.map_or("-001".into(), |cpu| format!("{cpu:03}")),
        }
    }
}

//! Groups samples into rows by the sort keys. A table covers one event, or several events that are
//! shown as one.

use std::cmp::{Ordering, Reverse};

use foldhash::HashMap;

use super::{Options, SortKey, percent};
use crate::format::labels::Value;
use crate::profile::collect::{Bucket, Context, Profile};
use crate::profile::frames::{Frame, FrameId, Function, TextId, WAKER_MARK};
use crate::profile::histogram::Weight;
use crate::profile::intern::Interner;
use crate::profile::labels::LabelSet;
use crate::profile::stacks::Stack;
use crate::profile::trim::ALL_HIDDEN;
use crate::symbols::DsoId;
use crate::text::{nameless_function, printable};

/// What the samples of a row have in common. Fields that are not sort keys are `None` or 0.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Key<'a> {
    comm: Option<&'a [u8]>,
    thread: Option<i32>,
    process: Option<i32>,
    dso: Option<&'a [u8]>,
    function: Option<(DsoId, Function)>,
    line: Option<TextId>,
    cpu: Option<u32>,
    labels: LabelSet,
    time: u64,
}

pub struct Row<'a> {
    /// The context of the last bucket added, which represents all of the row's samples.
    pub context: &'a Context,
    pub frame: Frame,
    pub own: Weight,
    /// The row's own weight and that of its callees.
    pub total: Weight,
    /// The row's index in order of creation, before sorting.
    number: u32,
    /// How many of the row's buckets have a call chain.
    chains: usize,
    /// The greatest distance, in frames, from the row's frame to the leaf of one of its stacks.
    height: usize,
    /// The last bucket that was added, so that recursion counts once.
    last_bucket: Option<u32>,
}

/// The slice of a bucket's call chain that a row's call graph shows.
#[derive(Clone, Copy)]
pub struct StackSlice {
    pub bucket: u32,
    /// The index of the slice's first frame, counted from the root.
    pub start: u32,
    /// Scratch space for the call graph, which sorts slices by it.
    pub key: u32,
}

pub struct Table<'a> {
    /// Sorted by the leading keys, and then heaviest first.
    pub rows: Vec<Row<'a>>,
    /// The weight of all samples that were read. Percentages are relative to it.
    pub whole: Weight,
    /// The weight of the samples whose own row passed the name filters.
    pub shown: Weight,
    /// Whether the rows' totals include their callees.
    pub has_children: bool,
    events: Vec<usize>,
    rows_by_frame: RowsByFrame,
}

/// The row of each frame in each interned context. `None` if the name filters exclude it.
type RowsByFrame = HashMap<(*const Context, FrameId), Option<u32>>;

/// A [`Table`] under construction.
struct Grouping<'a> {
    profile: &'a Profile,
    options: &'a Options,
    has_children: bool,
    keys: Interner<Key<'a>>,
    rows_by_frame: RowsByFrame,
    rows: Vec<Row<'a>>,
}

impl<'a> Table<'a> {
    pub fn new(profile: &'a Profile, events: &[usize], options: &'a Options) -> Self {
        let buckets = || buckets_of(profile, events);
        let has_children =
            options.children && buckets().any(|(_, bucket)| !bucket.chain.is_empty());
        let mut grouping = Grouping {
            profile,
            options,
            has_children,
            keys: Interner::default(),
            rows_by_frame: HashMap::default(),
            rows: Vec::new(),
        };
        let mut whole = Weight::default();
        for (number, bucket) in buckets() {
            whole += bucket.weight;
            grouping.add(number, &bucket);
        }
        let Grouping { mut rows, rows_by_frame, .. } = grouping;
        let mut shown = Weight::default();
        for row in &rows {
            shown += row.own;
        }
        // A hierarchy keeps the rows below the limit, since they count towards the levels above.
        rows.retain(|row| {
            options.hierarchy || percent(row.total.period, whole.period) >= options.percent_limit
        });
        // Among rows of equal weight, callers come first.
        let rank = |row: &Row| (Reverse(row.total.period), row.own.period, Reverse(row.height));
        rows.sort_unstable_by(|a, b| {
            let by = |keys: &[SortKey]| {
                let mut orders =
                    keys.iter().map(|&key| a.order(profile, key).cmp(&b.order(profile, key)));
                orders.find(|order| order.is_ne()).unwrap_or(Ordering::Equal)
            };
            let (leading, others) = options.sort.split_at(options.leading_keys);
            by(leading).then_with(|| rank(a).cmp(&rank(b))).then_with(|| by(others))
        });
        Self { rows, whole, shown, has_children, events: events.into(), rows_by_frame }
    }

    /// For each row of a batch that starts at `first`, the stack slices for its call graph.
    ///
    /// The batch has as many rows as fit in a fixed amount of memory, and at least one. A row that
    /// `is_wanted` rejects gets an empty list.
    pub fn slices_from(
        &self,
        profile: &Profile,
        first: usize,
        callers_first: bool,
        is_wanted: impl Fn(&Row) -> bool,
    ) -> Vec<Vec<StackSlice>> {
        const MAX_BATCH_SLICES: usize = 1 << 22;
        let mut lists = Vec::new();
        let mut list_of_row = HashMap::default();
        let mut total = 0;
        for row in &self.rows[first..] {
            let len = if is_wanted(row) { row.chains } else { 0 };
            total += len;
            if total > MAX_BATCH_SLICES && !lists.is_empty() {
                break;
            }
            if len > 0 {
                list_of_row.insert(row.number, lists.len());
            }
            lists.push(Vec::<StackSlice>::with_capacity(len));
        }
        let list_of_frame: HashMap<_, _> = (self.rows_by_frame.iter())
            .filter_map(|(&key, row)| Some((key, *list_of_row.get(&(*row)?)?)))
            .collect();
        if list_of_frame.is_empty() {
            return lists;
        }
        let buckets =
            buckets_of(profile, &self.events).filter(|(_, bucket)| !bucket.chain.is_empty());
        for (number, bucket) in buckets {
            let leaf_depth = bucket.chain.len() - 1;
            for (height, frame) in charged_frames(profile, &bucket, self.has_children).enumerate() {
                let Some(&list) = list_of_frame.get(&(std::ptr::from_ref(bucket.context), frame))
                else {
                    continue;
                };
                let start = match height.checked_sub(1) {
                    Some(calls) => leaf_depth - calls,
                    None if callers_first => 0,
                    None => leaf_depth,
                };
                if lists[list].last().is_none_or(|last| last.bucket != number) {
                    lists[list].push(StackSlice { bucket: number, start: start as u32, key: 0 });
                }
            }
        }
        lists
    }
}

/// The buckets of these events, with their numbers.
fn buckets_of<'a>(
    profile: &'a Profile,
    events: &[usize],
) -> impl Iterator<Item = (u32, Bucket<'a>)> {
    (0..)
        .zip(profile.buckets())
        .filter(|(_, bucket)| events.contains(&(bucket.context.event as usize)))
}

/// The frames whose rows a bucket counts for: its leaf, and with `has_children` its call chain.
fn charged_frames(
    profile: &Profile,
    bucket: &Bucket,
    has_children: bool,
) -> impl Iterator<Item = FrameId> {
    let callers = if has_children { bucket.chain } else { Stack::default() };
    [bucket.leaf].into_iter().chain(profile.stacks.frames(callers))
}

impl<'a> Grouping<'a> {
    fn add(&mut self, number: u32, bucket: &Bucket<'a>) {
        for (height, frame) in charged_frames(self.profile, bucket, self.has_children).enumerate() {
            let Some(index) = self.row_of(bucket.context, frame) else { continue };
            let row = &mut self.rows[index as usize];
            if row.last_bucket != Some(number) {
                row.last_bucket = Some(number);
                row.context = bucket.context;
                row.height = row.height.max(height);
                row.chains += usize::from(!bucket.chain.is_empty());
                row.total += bucket.weight;
                if height == 0 {
                    row.own += bucket.weight;
                }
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
            number: self.rows.len() as u32,
            chains: 0,
            height: 0,
            last_bucket: None,
        };
        let index = self.is_wanted(&row).then(|| self.keys.intern(self.key(context, &frame)));
        if index == Some(self.rows.len() as u32) {
            self.rows.push(row);
        }
        self.rows_by_frame.insert((context, id), index);
        index
    }

    fn key(&self, context: &Context, frame: &Frame) -> Key<'a> {
        let machine = &self.profile.machine;
        let by = |key| self.options.sorts_by(key);
        Key {
            comm: by(SortKey::Comm).then(|| machine.comm(context.comm)),
            thread: (by(SortKey::Pid) || by(SortKey::Tid)).then_some(context.tid.0),
            process: by(SortKey::Tgid).then_some(context.pid.0),
            dso: by(SortKey::Dso).then(|| &machine.symbols.dso(frame.dso).short_name[..]),
            function: by(SortKey::Sym).then_some((frame.dso, frame.function)),
            line: frame.line,
            cpu: context.cpu,
            labels: context.labels,
            time: context.time,
        }
    }

    fn is_wanted(&self, row: &Row) -> bool {
        let Options { comms, dsos, symbols, .. } = self.options;
        let path = &self.profile.machine.symbols.dso(row.frame.dso).description.path;
        let lists = |names: &[String], name: &dyn Fn() -> String| {
            names.is_empty() || names.contains(&name())
        };
        // A waker's functions have rows in the table of their own event.
        let has_row = if row.frame.is_label() && !self.profile.frames.is_placeholder(&row.frame) {
            self.options.sorts_by(SortKey::Sym)
        } else {
            !row.frame.is_waker
        };
        has_row
            && self.options.tasks.includes(row.context.pid, row.context.tid)
            && lists(comms, &|| row.comm(self.profile))
            && (lists(dsos, &|| row.dso(self.profile)) || lists(dsos, &|| printable(path).into()))
            && lists(symbols, &|| function_name(self.profile, &row.frame))
    }
}

/// The function's name. Without one, that is where it starts in its binary, or else the offset.
pub fn function_name(profile: &Profile, frame: &Frame) -> String {
    match (profile.frames.name(&profile.machine.symbols, frame.function), frame.function) {
        (_, Function::Unknown(0)) => "0000000000000000".into(),
        (_, Function::Unknown(offset)) => {
            let digits = (0..16)
                .rev()
                .map(|nibble| b"0123456789abcdef"[(offset >> (4 * nibble)) as usize & 15]);
            "0x".chars().chain(digits.map(char::from)).collect()
        }
        (_, Function::Nameless(start)) => {
            let binary = &profile.machine.symbols.dso(frame.dso).short_name;
            printable(&nameless_function(binary, start)).into()
        }
        (name, _) => printable(&name.unwrap_or_default()).into(),
    }
}

/// The suffix after a function's name, such as " (inlined)".
pub fn name_suffix(frame: &Frame) -> &'static str {
    if frame.is_label() {
        ""
    } else if frame.is_waker {
        WAKER_MARK
    } else if matches!(frame.function, Function::Inlined { .. }) {
        " (inlined)"
    } else {
        ""
    }
}

impl Row<'_> {
    pub fn comm(&self, profile: &Profile) -> String {
        printable(profile.machine.comm(self.context.comm)).into()
    }

    pub fn label<'p>(&self, profile: &'p Profile, column: usize) -> Value<'p> {
        profile.labels.value(profile.labels.id(self.context.labels, column))
    }

    pub fn dso(&self, profile: &Profile) -> String {
        if profile.frames.is_placeholder(&self.frame) {
            return ALL_HIDDEN.into();
        } else if self.frame.is_label() {
            return "[wait]".into();
        }
        printable(&profile.machine.symbols.dso(self.frame.dso).short_name).into()
    }

    /// The value that rows are compared by for a sort key. It is much cheaper than [`Self::cell`].
    fn order<'p>(&self, profile: &'p Profile, key: SortKey) -> (&'p [u8], u64) {
        let machine = &profile.machine;
        let context = self.context;
        match (key, self.frame.function) {
            (SortKey::Comm, _) => (machine.comm(context.comm), 0),
            (SortKey::Pid | SortKey::Tid, _) => (&[], context.tid.0 as u64),
            (SortKey::Tgid, _) => (&[], context.pid.0 as u64),
            (SortKey::Dso, _) => (&machine.symbols.dso(self.frame.dso).short_name, 0),
            (SortKey::Sym, Function::Symbol(symbol)) => (machine.symbols.raw_name(symbol), 0),
            (SortKey::Sym, Function::Inlined { name, .. } | Function::Label(name)) => {
                (profile.frames.text(name), 0)
            }
            (SortKey::Sym, Function::Unknown(offset) | Function::Nameless(offset)) => (&[], offset),
            (SortKey::Srcline, _) => {
                (self.frame.line.map_or(&[], |line| profile.frames.text(line)), 0)
            }
            (SortKey::Cpu, _) => (&[], context.cpu.unwrap_or(0).into()),
            (SortKey::Time, _) => (&[], context.time),
            (SortKey::Overhead, _) => (&[], 0),
            (SortKey::Label(column), _) => match self.label(profile, column) {
                Value::Text(text) => (text, 0),
                Value::Signed(number) => (&[], number as u64 ^ 1 << 63),
                Value::Unsigned(number) | Value::Hex(number) => (&[], number),
                Value::None => (&[0xff], 0),
                Value::Unknown => (&[0xff], 1),
                Value::Other => (&[0xff], 2),
            },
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
                [level, &function_name(profile, &self.frame), name_suffix(&self.frame)].concat()
            }
            SortKey::Srcline => {
                printable(self.frame.line.map_or(&[], |line| profile.frames.text(line))).into()
            }
            SortKey::Cpu => self.context.cpu.map_or("-001".into(), |cpu| format!("{cpu:03}")),
            SortKey::Time => crate::views::times::timestamp(self.context.time),
            SortKey::Overhead => String::new(),
            SortKey::Label(column) => self.label(profile, column).shown(),
        }
    }
}

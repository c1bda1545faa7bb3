//! Numbers the values of the labels that a view tells samples apart by, in bounded memory.

use anyhow::{Result, anyhow};

use super::intern::SliceInterner;
use crate::format::Header;
use crate::format::labels::{Entry, Selector, Value, items};
use crate::format::sample::Sample;
use crate::near_misses::NearMisses;
use crate::text::printable;

/// A view tells this many values of a label apart. Those that come later are all [`Value::Other`].
pub const MAX_VALUES: usize = 10_000;
/// The limit on labels, which only the names of goroutines' labels can reach.
const MAX_COLUMNS: usize = 64;

/// The values that every label has, in the order of their numbers.
const FIXED: [Value; 3] = [Value::None, Value::Unknown, Value::Other];
const OTHER: u32 = 2;

/// Which labels a view wants.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum LabelChoice {
    #[default]
    None,
    /// The first that the recording has, if any.
    First,
    Named(Vec<String>),
    All,
}

/// The values that the chosen labels have in one sample.
pub type LabelSet = u32;

/// One value of one label.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ValueId {
    /// The label's index among the chosen.
    pub column: usize,
    value: u32,
}

struct Column {
    /// Escaped.
    name: String,
    selector: Selector,
    /// Each value as its entry.
    values: SliceInterner<u8>,
}

impl Column {
    fn new(name: &[u8], selector: Selector) -> Self {
        let mut column =
            Self { name: printable(name).into(), selector, values: SliceInterner::default() };
        for value in FIXED {
            column.intern(value, &mut Vec::new());
        }
        column
    }

    fn intern(&mut self, value: Value, entry: &mut Vec<u8>) -> u32 {
        entry.clear();
        value.put(0, 0, entry);
        if self.values.len() < FIXED.len() + MAX_VALUES {
            return self.values.intern(entry);
        }
        self.values.find(entry).unwrap_or(OTHER)
    }
}

pub struct Labels {
    choice: LabelChoice,
    columns: Vec<Column>,
    /// The index of `--label go`, while further columns may be made for its names.
    open_go: Option<u8>,
    /// The names of goroutines' labels that samples had, to suggest.
    seen_keys: SliceInterner<u8>,
    /// For each set, the number of each column's value, as far as there were columns.
    sets: SliceInterner<u32>,
    /// The latest list and its set, since a thread's labels seldom change between its samples.
    latest: Option<(Vec<u8>, LabelSet)>,
    is_prepared: bool,
}

impl Default for Labels {
    fn default() -> Self {
        Self::new(LabelChoice::None)
    }
}

impl Labels {
    pub fn new(choice: LabelChoice) -> Self {
        let mut sets = SliceInterner::default();
        sets.intern(&[]);
        let seen_keys = SliceInterner::default();
        Self {
            choice,
            columns: Vec::new(),
            open_go: None,
            seen_keys,
            sets,
            latest: None,
            is_prepared: false,
        }
    }

    /// Makes the columns. Fails if the recording lacks a label that was named.
    fn prepare(&mut self, header: &Header) -> Result<()> {
        if std::mem::replace(&mut self.is_prepared, true) {
            return Ok(());
        }
        let wanted = match &self.choice {
            LabelChoice::None => 0,
            LabelChoice::First => 1,
            LabelChoice::All => usize::MAX,
            LabelChoice::Named(names) => {
                for name in names {
                    let selector =
                        Selector::named(name, &header.labels).map_err(|why| anyhow!(why))?;
                    self.columns.push(Column::new(name.as_bytes(), selector));
                }
                0
            }
        };
        for (label, declared) in (0..).zip(header.labels.iter().take(wanted)) {
            self.columns.push(Column::new(declared.name.as_bytes(), Selector { label, key: None }));
            self.open_go = self.open_go.or(declared.is_go().then_some(label));
        }
        Ok(())
    }

    /// Gives a column to one of a goroutine's labels, if the choice has room for it.
    fn note_key(&mut self, key: &[u8]) {
        if self.seen_keys.find(key).is_some() || self.seen_keys.len() == MAX_COLUMNS {
            return;
        }
        self.seen_keys.intern(key);
        let Some(label) = self.open_go else { return };
        let column = Column::new(key, Selector { label, key: Some(key.into()) });
        if self.choice == LabelChoice::All {
            self.columns.push(column);
        } else if self.columns[0].values.len() == FIXED.len() {
            // No set can then have a value that the new column lacks.
            self.columns[0] = column;
            self.open_go = None;
        }
    }

    #[inline]
    pub fn set_of(&mut self, header: &Header, sample: &Sample) -> Result<LabelSet> {
        if self.choice == LabelChoice::None { Ok(0) } else { self.look_up(header, sample) }
    }

    fn look_up(&mut self, header: &Header, sample: &Sample) -> Result<LabelSet> {
        self.prepare(header)?;
        let Some(list) = sample.labels() else { return Ok(0) };
        if let Some((_, set)) = self.latest.as_ref().filter(|(latest, _)| latest == list) {
            return Ok(*set);
        }
        items(list).filter_map(|item| item.key).for_each(|key| self.note_key(key));
        let mut buffer = self.latest.take().unwrap_or_default().0;
        let number = |it: &mut Column| it.intern(it.selector.value_in(list), &mut buffer);
        let mut numbers = Vec::from_iter(self.columns.iter_mut().map(number));
        // Columns that come later must not make an equal set look different.
        numbers.truncate(numbers.iter().rposition(|&it| it != 0).map_or(0, |last| last + 1));
        let set = self.sets.intern(&numbers);
        list.clone_into(&mut buffer);
        self.latest = Some((buffer, set));
        Ok(set)
    }

    /// The names of the chosen labels, in the order of their columns.
    pub fn names(&self) -> impl ExactSizeIterator<Item = &str> {
        self.columns.iter().map(|column| column.name.as_str())
    }

    pub fn name(&self, column: usize) -> &str {
        self.columns.get(column).map_or("", |it| &it.name)
    }

    pub fn id(&self, set: LabelSet, column: usize) -> ValueId {
        ValueId { column, value: self.sets.get(set).get(column).copied().unwrap_or(0) }
    }

    /// The value that a set has of each chosen label.
    pub fn ids(&self, set: LabelSet) -> impl Iterator<Item = ValueId> {
        (0..self.columns.len()).map(move |column| self.id(set, column))
    }

    pub fn value(&self, id: ValueId) -> Value<'_> {
        let entry =
            self.columns.get(id.column).and_then(|it| Entry::all(it.values.get(id.value)).next());
        entry.map_or(Value::None, |entry| entry.value())
    }

    /// The name of the frame that stands for the first chosen label in a picture. `None` if there is no
    /// such label.
    pub fn root_frame(&self, set: LabelSet) -> Option<String> {
        let name = &self.columns.first()?.name;
        Some(match self.value(self.id(set, 0)) {
            Value::None => format!("[no {name}]"),
            Value::Unknown => format!("[unknown {name}]"),
            Value::Other => format!("[other {name}]"),
            value => value.shown(),
        })
    }

    /// Whether some label has so many values that new ones are `[other]`.
    pub fn is_full(&self) -> bool {
        self.columns.iter().any(|column| column.values.len() == FIXED.len() + MAX_VALUES)
    }

    /// An estimate of the memory in use, in the units of [`super::calls::CallGraphs::size`].
    pub fn size(&self) -> usize {
        self.sets.len() + 8 * self.columns.iter().map(|it| it.values.len()).sum::<usize>()
    }

    /// For the labels with too many values, and the names of goroutines' labels that no sample had.
    /// `samples` has each set with a number of samples.
    pub fn warnings(&self, samples: impl Iterator<Item = (LabelSet, u64)>) -> Vec<String> {
        let mut others = vec![0; self.columns.len()];
        for (set, samples) in samples.take(if others.is_empty() { 0 } else { usize::MAX }) {
            self.ids(set)
                .filter(|id| id.value == OTHER)
                .for_each(|id| others[id.column] += samples);
        }
        let warning = |(Column { name, selector, .. }, others): (&Column, u64)| {
            if others > 0 {
                return Some(format!(
                    "the label `{name}` has over {MAX_VALUES} values, so the {others} samples with later \
                     ones are under [other]; use shape(), --filter or --time"
                ));
            }
            selector.key.as_ref().filter(|key| self.seen_keys.find(key).is_none())?;
            let mut near = NearMisses::new(name);
            (0..self.seen_keys.len() as u32).for_each(|id| near.offer(self.seen_keys.get(id)));
            let hint = near.quoted().first().map(|near| format!("did you mean {near}?"));
            let hint = hint.unwrap_or("`recorder script` shows those that they have".into());
            Some(format!("no goroutine had the label `{name}`; {hint}"))
        };
        self.columns.iter().zip(others).filter_map(warning).collect()
    }
}

//! Labels in a recording. A note declares each, and every sample holds their values in its AUX field,
//! which perf skips. So a sample can be read without any record before it.
//!
//! The values are a list of entries: see `recorder_common::labels`. A label without an entry is
//! unknown.

use std::borrow::Cow;

use recorder_common::labels::{EntryHeader, flag, kind};
use zerocopy::{FromBytes, IntoBytes};

use crate::near_misses::nearest;
use crate::text::printable;

/// The label that stands for all of a goroutine's labels, each under its own name.
pub const GO: &str = "go";

/// One `--label` flag.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Declared {
    pub name: String,
    /// For a label that needs no expression, its name again.
    pub expression: String,
}

impl Declared {
    pub fn is_go(&self) -> bool {
        self.name == GO && self.expression == GO
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Value<'a> {
    Signed(i64),
    Unsigned(u64),
    Hex(u64),
    Text(&'a [u8]),
    /// The label has no value, as when it is read through a null pointer.
    None,
    /// It could not be read.
    Unknown,
    /// It stands for the values beyond a limit on distinct ones.
    Other,
}

impl<'a> Value<'a> {
    /// The value as a filter's pattern sees it. `None` unless it is a number or a text.
    pub fn text(self) -> Option<Cow<'a, [u8]>> {
        let number = match self {
            Self::Text(text) => return Some(text.into()),
            Self::Signed(number) => number.to_string(),
            Self::Unsigned(number) => number.to_string(),
            Self::Hex(number) => format!("{number:#x}"),
            Self::None | Self::Unknown | Self::Other => return None,
        };
        Some(number.into_bytes().into())
    }

    /// The value for people, escaped. The rest are in brackets.
    pub fn shown(self) -> String {
        match (self, self.text()) {
            (Self::Text([]), _) => "[empty]".into(),
            (_, Some(text)) => printable(&text).into(),
            (Self::Unknown, _) => "[unknown]".into(),
            (Self::Other, _) => "[other]".into(),
            _ => "[none]".into(),
        }
    }

    /// Appends the value's entry to a list.
    pub fn put(self, label: u8, flags: u16, list: &mut Vec<u8>) {
        let (kind, payload): (_, &[u8]) = match &self {
            Self::Signed(number) => (kind::SIGNED, number.as_bytes()),
            Self::Unsigned(number) => (kind::UNSIGNED, number.as_bytes()),
            Self::Hex(number) => (kind::HEX, number.as_bytes()),
            Self::Text(text) => (kind::TEXT, text),
            Self::None => (kind::NONE, &[]),
            Self::Unknown => (kind::UNKNOWN, &[]),
            Self::Other => (kind::OTHER, &[]),
        };
        Entry { header: EntryHeader { label, kind, flags, len: 0, fold: 0 }, payload }.put(list);
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Entry<'a> {
    pub header: EntryHeader,
    pub payload: &'a [u8],
}

impl<'a> Entry<'a> {
    /// The whole entries at the front of a list.
    pub fn all(mut list: &'a [u8]) -> impl Iterator<Item = Self> + Clone {
        std::iter::from_fn(move || {
            let (header, rest) = EntryHeader::read_from_prefix(list).ok()?;
            let len = usize::from(header.len);
            list = rest.get(len.next_multiple_of(8)..)?;
            Some(Self { header, payload: &rest[..len] })
        })
    }

    pub fn word(&self, index: usize) -> Option<u64> {
        self.payload.as_chunks().0.get(index).copied().map(u64::from_le_bytes)
    }

    pub fn value(&self) -> Value<'a> {
        match (self.header.kind, self.word(0)) {
            (kind::SIGNED, Some(word)) => Value::Signed(word as i64),
            (kind::UNSIGNED, Some(word)) => Value::Unsigned(word),
            (kind::HEX, Some(word)) => Value::Hex(word),
            (kind::TEXT, _) => Value::Text(self.payload),
            (kind::NONE, _) => Value::None,
            (kind::OTHER, _) => Value::Other,
            _ => Value::Unknown,
        }
    }

    pub fn is_key(&self) -> bool {
        self.header.flags & flag::KEY != 0
    }

    /// Appends the entry to a list, with the length of its payload.
    pub fn put(&self, list: &mut Vec<u8>) {
        let header = EntryHeader { len: self.payload.len() as u16, ..self.header };
        list.extend_from_slice(header.as_bytes());
        list.extend_from_slice(self.payload);
        list.resize(list.len().next_multiple_of(8), 0);
    }
}

/// A value in a list, with the label that it belongs to.
#[derive(Clone, Copy, Debug)]
pub struct Item<'a> {
    /// The index of the `--label` flag.
    pub label: u8,
    /// The name of one of a goroutine's labels.
    pub key: Option<&'a [u8]>,
    pub value: Value<'a>,
}

pub fn items(list: &[u8]) -> impl Iterator<Item = Item<'_>> {
    let mut entries = Entry::all(list);
    std::iter::from_fn(move || {
        let first = entries.next()?;
        let (key, entry) =
            if first.is_key() { (Some(first.payload), entries.next()?) } else { (None, first) };
        Some(Item { label: entry.header.label, key, value: entry.value() })
    })
}

/// Each label's name, escaped, and its value in a list. `go` itself is listed only if it is unknown.
pub fn named_values<'a>(
    declared: &'a [Declared],
    list: &'a [u8],
) -> Vec<(Cow<'a, str>, Value<'a>)> {
    let mut named = Vec::new();
    for (label, declared) in (0..).zip(declared) {
        let own = items(list).filter(|item| item.label == label);
        named.extend(own.filter_map(|item| Some((printable(item.key?), item.value))));
        let value = Selector { label, key: None }.value_in(list);
        if !declared.is_go() || value != Value::None {
            named.push((printable(declared.name.as_bytes()), value));
        }
    }
    named
}

/// Picks one label's value out of a list.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Selector {
    pub label: u8,
    /// See [`Item::key`].
    pub key: Option<Box<[u8]>>,
}

impl Selector {
    /// With `--label go`, any name that no flag has is taken for one of a goroutine's labels. The
    /// error is a message for the user.
    pub fn named(name: &str, declared: &[Declared]) -> Result<Self, String> {
        let find = |is_it: &dyn Fn(&Declared) -> bool| Some(declared.iter().position(is_it)? as u8);
        if let Some(label) = find(&|it| it.name == name && !it.is_go()) {
            return Ok(Self { label, key: None });
        } else if let Some(label) = find(&Declared::is_go) {
            return Ok(Self { label, key: Some(name.as_bytes().into()) });
        }
        let names = Vec::from_iter(declared.iter().map(|it| printable(it.name.as_bytes())));
        let remedy = match nearest(name, &names) {
            Some(near) => format!("did you mean `{near}`?"),
            None if names.is_empty() => "record with --label".into(),
            None => format!("the labels are {}", names.join(", ")),
        };
        Err(format!("there is no label `{name}`; {remedy}"))
    }

    pub fn value_in<'a>(&self, list: &'a [u8]) -> Value<'a> {
        // The entry that ends a goroutine's labels has no key, and stands for those that it lacks.
        let is_it = |item: &Item| {
            item.label == self.label && (item.key.is_none() || item.key == self.key.as_deref())
        };
        items(list).find(is_it).map_or(Value::Unknown, |item| item.value)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn declared() -> [Declared; 3] {
        [("q", "str(query)"), (GO, GO), ("n", "count")]
            .map(|(name, expression)| Declared { name: name.into(), expression: expression.into() })
    }

    fn list(end_of_go: Value) -> Vec<u8> {
        let mut list = Vec::new();
        Value::Text(b"SELECT\x1b").put(0, 0, &mut list);
        Value::Text(b"path").put(1, flag::KEY, &mut list);
        Value::Text(b"").put(1, 0, &mut list);
        end_of_go.put(1, 0, &mut list);
        list
    }

    #[test]
    fn a_missing_entry_is_unknown_and_a_missing_key_is_so_only_in_an_incomplete_list() {
        let shown =
            |name, end| Selector::named(name, &declared()).unwrap().value_in(&list(end)).shown();
        let all = ["q", "path", "user", "n"];
        let complete = ["SELECT\\x1b", "[empty]", "[none]", "[unknown]"];
        assert_eq!(all.map(|name| shown(name, Value::None)), complete);
        assert_eq!(shown("user", Value::Unknown), "[unknown]");
    }

    #[test]
    fn a_list_that_is_cut_anywhere_gives_its_whole_entries() {
        let (list, declared) = (list(Value::None), declared());
        for len in 0..list.len() {
            let named = named_values(&declared, &list[..len]);
            assert_eq!(named[0].1 == Value::Unknown, len < 16);
            assert!(named.contains(&(GO.into(), Value::Unknown)));
        }
    }

    #[test]
    fn an_unknown_name_gets_a_near_miss() {
        let error = Selector::named("qq", &declared()[..1]).unwrap_err();
        assert!(error.contains("did you mean `q`"), "{error}");
    }
}

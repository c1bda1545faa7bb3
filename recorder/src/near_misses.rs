//! "Did you mean": the known names that are closest to one that the user typed.

use std::collections::BTreeSet;

use crate::text::printable;

const MAX_NEAR_MISSES: usize = 3;
/// A shorter name does not count as a substring match, since it would match too many names.
const MIN_PART_BYTES: usize = 3;

/// The edit distance between two lower-case names, or `None` unless they are close. They are close
/// if at most a third of `typed` is wrong, if `name` contains `typed`, or if `typed` starts with
/// `name`.
fn distance(typed: &str, name: &str) -> Option<usize> {
    let length_difference = typed.len().abs_diff(name.len());
    let is_part = typed.len().min(name.len()) >= MIN_PART_BYTES
        && (name.contains(typed) || typed.starts_with(name));
    if is_part {
        return Some(length_difference);
    }
    let allowed = typed.len().div_ceil(3);
    if length_difference > allowed {
        return None;
    }
    Some(strsim::osa_distance(typed, name)).filter(|&edits| edits <= allowed)
}

/// The closest candidate, if any is close.
pub fn nearest<T: AsRef<str>>(typed: &str, candidates: impl IntoIterator<Item = T>) -> Option<T> {
    let typed = typed.to_lowercase();
    let scored = candidates.into_iter().filter_map(|candidate| {
        Some((distance(&typed, &candidate.as_ref().to_lowercase())?, candidate))
    });
    scored.min_by_key(|(distance, _)| *distance).map(|(_, candidate)| candidate)
}

/// Keeps the few closest of the names that it is offered. The names may come from a recording, so
/// they are escaped.
pub struct NearMisses {
    typed: String,
    best: BTreeSet<(usize, String)>,
}

impl NearMisses {
    /// `typed` may be a glob.
    pub fn new(typed: &str) -> Self {
        Self { typed: typed.replace(['*', '?'], "").to_lowercase(), best: BTreeSet::new() }
    }

    pub fn offer(&mut self, name: &[u8]) {
        let shown = printable(name);
        if let Some(distance) = distance(&self.typed, &shown.to_lowercase()) {
            self.best.insert((distance, shown.into()));
        }
        if self.best.len() > MAX_NEAR_MISSES {
            self.best.pop_last();
        }
    }

    /// The names, each in backquotes, closest first.
    pub fn quoted(&self) -> Vec<String> {
        self.best.iter().map(|(_, name)| format!("`{name}`")).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_close_names_are_suggested() {
        let names = ["addr", "period", "phys_addr"];
        assert_eq!(nearest("peroid", names), Some("period"));
        assert_eq!(nearest("ADDRESS", names), Some("addr"));
        assert_eq!(nearest("hys", names), Some("phys_addr"));
        assert_eq!(nearest("banana", names), None);
    }
}

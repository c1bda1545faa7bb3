//! Offers names in place of one that nothing bears.

use std::collections::BTreeSet;

use crate::text::printable;

const MAX_NEAR_MISSES: usize = 3;

/// The names that are closest to what the user typed.
pub struct NearMisses {
    typed: String,
    best: BTreeSet<(usize, String)>,
}

impl NearMisses {
    pub fn new(typed: &str) -> Self {
        Self { typed: typed.replace(['*', '?'], "").to_lowercase(), best: BTreeSet::new() }
    }

    pub fn offer(&mut self, name: &[u8]) {
        let shown = printable(name);
        let (typed, lower) = (&self.typed, shown.to_lowercase());
        let allowed = typed.len().div_ceil(3);
        let distance = match lower.len().abs_diff(typed.len()) {
            longer if typed.len() >= 3 && lower.contains(typed) => longer,
            difference if difference <= allowed => match strsim::osa_distance(typed, &lower) {
                close if close <= allowed => close,
                _ => return,
            },
            _ => return,
        };
        self.best.insert((distance, shown.into()));
        if self.best.len() > MAX_NEAR_MISSES {
            self.best.pop_last();
        }
    }

    /// Each in backquotes, the closest first.
    pub fn quoted(&self) -> Vec<String> {
        self.best.iter().map(|(_, name)| format!("`{name}`")).collect()
    }
}

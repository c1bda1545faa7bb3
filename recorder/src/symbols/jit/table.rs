//! The table of the functions that a JIT compiler has generated.
//!
//! A compiler may reuse an address for another function. Each reuse starts a new era of the
//! address, and the era is stored in the top bits of the function's offsets in the DSO. So a place
//! always means the same function, and only the process's mappings change with time. The machine
//! applies each [`Reuse`] in time order, like a mapping.

use std::ops::Range;

use crate::symbols::range_map::RangeMap;
use crate::symbols::table::NameBuffer;

/// The generation of an address: 0 for its first function, and higher after each reuse.
pub type Era = u16;

const ADDRESS_BITS: u32 = 48;

/// Estimates of the memory for a piece of a function, an entry of `latest`, and a reuse. A reuse
/// ends up in the process's eras, and splits one of its mappings.
const PIECE_BYTES: usize = 128;
const LATEST_BYTES: usize = 64;
const REUSE_BYTES: usize = 192;

/// What is added to an address to get its offset in this era.
pub fn era_shift(era: Era) -> u64 {
    u64::from(era) << ADDRESS_BITS
}

/// The era of `offset`, given the address that resolved to it.
pub fn era_of(offset: u64, address: u64) -> Era {
    (offset.wrapping_sub(address) >> ADDRESS_BITS) as Era
}

/// A compiled function. Later functions may have overwritten parts of it.
#[derive(Clone)]
pub struct CompiledFunction {
    pub range: Range<u64>,
    /// The position of the name in [`JitTable::text`].
    pub name: u32,
    /// When the function replaced another, by the recording's clock.
    pub since: Option<u64>,
}

/// A reuse of addresses: from `time` on, `start..end` is in `era`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Reuse {
    pub time: u64,
    pub start: u64,
    pub end: u64,
    pub era: Era,
}

impl Reuse {
    fn of(offsets: &Range<u64>, time: u64) -> Self {
        let era = (offsets.start >> ADDRESS_BITS) as Era;
        let [start, end] = [offsets.start, offsets.end].map(|it| it.saturating_sub(era_shift(era)));
        Self { time, start, end, era }
    }
}

#[derive(Default)]
pub struct JitTable {
    /// The functions by offset, which includes the era.
    pub pieces: RangeMap<CompiledFunction>,
    pub text: NameBuffer,
    /// The latest era of each address at which code was loaded.
    latest: RangeMap<Era>,
    /// The reuses that have not been taken yet, to be applied to the machine.
    pub reuses: Vec<Reuse>,
    /// The number of all reuses, including those that were taken.
    reuse_count: usize,
    /// The highest era and the latest time of any reuse.
    last_reuse: Option<(Era, u64)>,
    bytes: usize,
}

impl JitTable {
    /// Assigns the range `piece` to a function. Both ranges are offsets, which include the era.
    pub fn add(
        &mut self,
        piece: Range<u64>,
        function: Range<u64>,
        name: &[u8],
        since: Option<u64>,
    ) {
        if let Some(reuse) = since.map(|time| Reuse::of(&function, time)) {
            let (era, time) = self.last_reuse.unwrap_or_default();
            self.last_reuse = Some((era.max(reuse.era), time.max(reuse.time)));
            self.reuses.push(reuse);
            self.reuse_count += 1;
        }
        self.bytes += PIECE_BYTES + name.len();
        self.pieces
            .insert(piece, CompiledFunction { range: function, name: self.text.add(name), since });
    }

    /// Adds a function that was loaded at `addresses`. With a time, it starts a new era if other
    /// code was there. Without one, it replaces that code for earlier samples too.
    pub fn load(&mut self, addresses: Range<u64>, name: &[u8], time: Option<u64>) {
        let is_repeated = self
            .latest_at(addresses.start)
            .is_some_and(|(range, old)| range == addresses && old == name);
        if is_repeated || addresses.is_empty() || addresses.end >= era_shift(1) {
            return;
        }
        let previous = self.latest.overlapping(addresses.clone()).map(|(_, &era)| era).max();
        let era = previous.map_or(0, |era| era.saturating_add(time.is_some().into()));
        let offsets = addresses.start + era_shift(era)..addresses.end + era_shift(era);
        self.add(offsets.clone(), offsets, name, time.filter(|_| era > 0));
        self.latest.insert(addresses, era);
        self.bytes += LATEST_BYTES;
    }

    /// An estimate of the memory in use, in the table and in the process's mappings.
    pub fn bytes(&self) -> usize {
        self.bytes + self.reuse_count * REUSE_BYTES
    }

    /// The part of [`Self::bytes`] that is in the process's mappings, and so outlives the table.
    pub fn bytes_of_taken_reuses(&self) -> usize {
        (self.reuse_count - self.reuses.len()) * REUSE_BYTES
    }

    /// An era later than all that are in use, and the time of the latest reuse.
    pub fn next_era(&self) -> (Era, Option<u64>) {
        self.last_reuse.map_or((0, None), |(era, time)| (era.saturating_add(1), Some(time)))
    }

    /// The era of the last function loaded at an address. `None` if nothing was loaded there.
    pub fn latest_era(&self, address: u64) -> Option<Era> {
        self.latest.at(address).map(|(_, &era)| era)
    }

    /// For the last function loaded at `address`: the range that it still occupies, and its name.
    pub fn latest_at(&self, address: u64) -> Option<(Range<u64>, &[u8])> {
        let (addresses, &era) = self.latest.at(address)?;
        let (_, function) = self.pieces.at(address + era_shift(era))?;
        Some((addresses, self.text.get(function.name)))
    }

    #[cfg(test)]
    pub fn name_at(&self, address: u64, era: Era) -> &str {
        let found = self.pieces.at(address + era_shift(era));
        found.map_or("-", |(_, it)| str::from_utf8(self.text.get(it.name)).unwrap())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_reuses_up_to_any_moment_lead_to_the_function_of_that_moment() {
        let mut rng = fastrand::Rng::with_seed(16);
        let (mut table, mut states) = (JitTable::default(), vec![vec![None; 64]]);
        for time in 1..300 {
            let start = rng.u64(..60);
            let (addresses, name) = (start..start + rng.u64(..5), format!("f{}", rng.u8(..9)));
            table.load(addresses.clone(), name.as_bytes(), Some(time));
            let mut state = states.last().unwrap().clone();
            addresses.for_each(|address| state[address as usize] = Some(name.clone()));
            states.push(state);
        }
        for (time, state) in (0..).zip(states) {
            for (address, name) in (0..).zip(state).filter(|(_, name)| name.is_some()) {
                let is_in_force =
                    |it: &&Reuse| it.time <= time && (it.start..it.end).contains(&address);
                let era = table.reuses.iter().filter(is_in_force).map(|it| it.era).max();
                assert_eq!(Some(table.name_at(address, era.unwrap_or(0))), name.as_deref());
            }
        }
    }

    #[test]
    fn code_that_is_described_again_starts_no_era() {
        let mut table = JitTable::default();
        (1..4).for_each(|time| table.load(0x10..0x20, b"f", Some(time)));
        assert_eq!((table.latest_era(0x10), table.reuses.len()), (Some(0), 0));
    }
}

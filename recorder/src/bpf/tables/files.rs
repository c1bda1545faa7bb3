//! Tells the kernel which binary each file is. See `recorder_common::files`.

use recorder_common::files::Sighting;
use recorder_common::names::SIGHTINGS;

use super::NameTables;
use crate::format::Pid;
use crate::host::clock::Clock;
use crate::machine::Machine;
use crate::symbols::{DsoId, Origin};

const SECOND_NS: u64 = 1_000_000_000;

impl NameTables {
    /// `machine` has seen every record before `through`.
    pub(super) fn answer_sightings(&mut self, machine: &Machine, through: u64) {
        for entry in 0..SIGHTINGS.entries {
            let word = |word: usize| self.load(SIGHTINGS.word(entry, word as u32));
            if !(1..through).contains(&word(Sighting::TIME as usize)) {
                continue;
            }
            let sighting = Sighting::from_words(std::array::from_fn(word));
            if let Some(dso) = self.binary_of(&sighting, word(Sighting::SEAL as usize), machine) {
                self.add_key(sighting.key, |tables| tables.dso_entry(dso));
            }
            self.store(SIGHTINGS.word(entry, Sighting::TIME), 0);
        }
    }

    /// `None` unless the record of its mapping is certain to tell of the file as it was seen.
    fn binary_of(&self, sighting: &Sighting, seal: u64, machine: &Machine) -> Option<DsoId> {
        let mapping = machine.certain_mapping(Pid(sighting.pid as i32), sighting.address)?;
        let described_at = mapping.time.max(self.made_at);
        let wall_clock_lead = Clock::REALTIME.now_ns().saturating_sub(Clock::MONOTONIC.now_ns());
        // A ctime lags by up to a tick, or on some file systems is in whole seconds.
        let lag = if sighting.changed_at.is_multiple_of(SECOND_NS) {
            2 * SECOND_NS
        } else {
            SECOND_NS / 50
        };
        let is_right = seal == sighting.seal(mapping.place(sighting.address).offset)
            && mapping.time <= sighting.time
            && sighting.changed_at.saturating_add(lag) < described_at + wall_clock_lead
            && matches!(machine.symbols.dso(mapping.dso).description.origin, Origin::File { .. });
        is_right.then_some(mapping.dso)
    }
}

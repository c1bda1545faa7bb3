//! Answers the program's reports of unknown files with the binary that each is. See
//! `recorder_common::files`.

use recorder_common::files::UnknownFile;
use recorder_common::names::UNKNOWN_FILES;

use super::NameTables;
use crate::format::Pid;
use crate::host::clock::Clock;
use crate::machine::Machine;
use crate::symbols::{DsoId, Origin};

const SECOND_NS: u64 = 1_000_000_000;

impl NameTables {
    /// Answers and frees the reports from before `through`. `machine` has seen every record before
    /// that time.
    pub(super) fn resolve_unknown_files(&mut self, machine: &Machine, through: u64) {
        for entry in 0..UNKNOWN_FILES.entries {
            let word = |word: usize| self.load(UNKNOWN_FILES.word(entry, word as u32));
            if !(1..through).contains(&word(UnknownFile::TIME as usize)) {
                continue;
            }
            let unknown_file = UnknownFile::from_words(std::array::from_fn(word));
            if let Some(dso) =
                self.binary_of(&unknown_file, word(UnknownFile::SEAL as usize), machine)
            {
                self.add_key(unknown_file.key, |tables| tables.dso_entry(dso));
            }
            self.store(UNKNOWN_FILES.word(entry, UnknownFile::TIME), 0);
        }
    }

    /// The binary that the reporting process maps at the reported address. `None` unless that
    /// mapping is certain to be of the file as the program saw it: it must be older than the
    /// report, and newer than the file's last change.
    fn binary_of(&self, unknown_file: &UnknownFile, seal: u64, machine: &Machine) -> Option<DsoId> {
        let mapping =
            machine.current_code_mapping_at(Pid(unknown_file.pid as i32), unknown_file.address)?;
        let described_at = mapping.time.max(self.made_at);
        let wall_clock_lead = Clock::REALTIME.now_ns().saturating_sub(Clock::MONOTONIC.now_ns());
        // A ctime lags by up to a tick, or on some file systems is in whole seconds.
        let lag = if unknown_file.changed_at.is_multiple_of(SECOND_NS) {
            2 * SECOND_NS
        } else {
            SECOND_NS / 50
        };
        let is_right = seal == unknown_file.seal(mapping.place(unknown_file.address).offset)
            && mapping.time <= unknown_file.time
            && unknown_file.changed_at.saturating_add(lag) < described_at + wall_clock_lead
            && matches!(machine.symbols.dso(mapping.dso).description.origin, Origin::File { .. });
        is_right.then_some(mapping.dso)
    }
}

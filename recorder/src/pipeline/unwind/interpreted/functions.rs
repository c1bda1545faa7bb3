//! Gives each line of an interpreted function a synthetic address, and gives the machine the
//! symbols and source lines for those addresses.
//!
//! The addresses are allocated in volumes, each of which is a DSO. When a volume is full, a new one
//! is started, so memory stays bounded.

use foldhash::{HashMap, HashSet};

use crate::format::interpreted::{Code, MISSING, Volume, addresses_of, offsets_of};
use crate::format::names::{Property, TextNumber};
use crate::machine::Machine;
use crate::symbols::DsoId;

/// The most memory that the names of one volume may take. That is room for some 50,000 functions.
const MAX_VOLUME_BYTES: usize = 16 << 20;
/// The size at which the cache of instructions is emptied.
const MAX_INSTRUCTIONS: usize = 1 << 16;

/// The functions of one runtime.
#[derive(Default)]
pub struct Functions {
    volume: Volume,
    previous_volume: Option<Volume>,
    dso: Option<DsoId>,
    /// The memory that the volume's names take.
    bytes: usize,
    /// The number of each function, by its name and file.
    numbers: HashMap<(String, TextNumber), u32>,
    files: HashMap<String, TextNumber>,
    /// The offsets whose source lines the machine has been given.
    lines: HashSet<u64>,
    /// A cache of offsets in the volume, by the code's fingerprint and the instruction.
    instructions: HashMap<(u64, u64), u64>,
}

/// A function's name as views show it. The last two components of its path are enough to tell one
/// package's `models.py` from another's.
fn display_name(name: &str, file: Option<&str>) -> String {
    let Some(file) = file else { return format!("{name} (?)") };
    let start = file.rmatch_indices('/').nth(1).map_or(0, |(at, _)| at + 1);
    format!("{name} ({})", &file[start..])
}

impl Functions {
    /// Starts a new volume if there is none or the present one is full. Must be called before each
    /// stack, so that no stack spans two volumes.
    pub fn make_room(&mut self, machine: &mut Machine, runtime: &str, next_volume: &mut Volume) {
        if self.dso.is_some() && self.bytes <= MAX_VOLUME_BYTES {
            return;
        }
        // The volume that has just filled up stays, for the samples that are still on their way to
        // an output. The one before it is freed.
        if let Some(older) = self.previous_volume {
            machine.forget_volume(older);
        }
        let previous_volume = self.dso.is_some().then_some(self.volume);
        let volume = *next_volume;
        *next_volume = volume.wrapping_add(1);
        let dso = Some(machine.open_volume(volume, runtime));
        *self = Self { volume, previous_volume, dso, ..Self::default() };
        self.add_to_dso(machine, 0..0, Property::Archived);
        let name = format!("[missing {runtime} frames]");
        self.add_to_dso(machine, offsets_of(MISSING), Property::Symbol { name: name.as_bytes() });
    }

    /// Adds a symbol, a line or the like to the volume's DSO, and counts its memory.
    fn add_to_dso(&mut self, machine: &mut Machine, range: std::ops::Range<u64>, fact: Property) {
        self.bytes += self.dso.map_or(0, |dso| machine.symbols.add_embedded_fact(dso, range, fact));
    }

    /// The address of the placeholder for frames that could not be read.
    pub fn missing(&self) -> u64 {
        addresses_of(self.volume).start + offsets_of(MISSING).start
    }

    /// The address of the line that an instruction belongs to. `None` if the function's name could
    /// not be read.
    pub fn address(
        &mut self,
        machine: &mut Machine,
        code: &dyn Code,
        instruction: u64,
    ) -> Option<u64> {
        let key = (code.fingerprint(), instruction);
        let offset = match self.instructions.get(&key) {
            Some(&known) if code.name().is_some() => known,
            _ => {
                let offset = self.add_line(machine, code, instruction)?;
                if self.instructions.len() == MAX_INSTRUCTIONS {
                    self.instructions.clear();
                }
                *self.instructions.entry(key).or_insert(offset)
            }
        };
        Some(addresses_of(self.volume).start + offset)
    }

    /// Returns the offset of an instruction's line: the start of its function plus the line number.
    /// Adds the function and the line to the volume if they are new.
    fn add_line(
        &mut self,
        machine: &mut Machine,
        code: &dyn Code,
        instruction: u64,
    ) -> Option<u64> {
        let name = code.name()?;
        let path = code.file();
        let file = path.map_or(0, |path| self.file_number(machine, path));
        let next = MISSING + 1 + self.numbers.len() as u32;
        let number = *self.numbers.entry((name.into(), file)).or_insert(next);
        let offsets = offsets_of(number);
        if number == next {
            let name = if code.is_named_in_full() { name.into() } else { display_name(name, path) };
            self.bytes += name.len();
            self.add_to_dso(machine, offsets.clone(), Property::Symbol { name: name.as_bytes() });
        }
        let fits = |&line: &u32| offsets.contains(&(offsets.start + u64::from(line)));
        let Some(line) = code.line_at(instruction).filter(fits) else { return Some(offsets.start) };
        let offset = offsets.start + u64::from(line);
        if self.lines.insert(offset) {
            self.add_to_dso(machine, offset..offset + 1, Property::Line { file, line });
        }
        Some(offset)
    }

    fn file_number(&mut self, machine: &mut Machine, path: &str) -> TextNumber {
        let next = self.files.len() as TextNumber + 1;
        let number = *self.files.entry(path.into()).or_insert(next);
        if number == next {
            self.add_to_dso(machine, 0..0, Property::Text { number, text: path.as_bytes() });
        }
        number
    }
}

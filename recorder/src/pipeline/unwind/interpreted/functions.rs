//! Gives each line of an interpreted function an address, and the machine its names.

use foldhash::{HashMap, HashSet};

use crate::format::interpreted::{Code, MISSING, Volume, addresses_of, offsets_of};
use crate::format::names::{Fact, TextNumber};
use crate::interpreter::Runtime;
use crate::machine::Machine;
use crate::symbols::DsoId;

/// What the names of a volume may take. That is room for some 50,000 functions.
const MAX_VOLUME_BYTES: usize = 16 << 20;
/// Past this many, instructions are looked up anew.
const MAX_INSTRUCTIONS: usize = 1 << 16;

/// The functions of one runtime.
#[derive(Default)]
pub struct Functions {
    volume: Volume,
    previous_volume: Option<Volume>,
    dso: Option<DsoId>,
    bytes: usize,
    /// By name and file.
    numbers: HashMap<(String, TextNumber), u32>,
    files: HashMap<String, TextNumber>,
    lines: HashSet<u64>,
    /// The offset in the volume, by fingerprint and instruction.
    instructions: HashMap<(u64, u64), u64>,
}

/// A path's last two parts tell `models.py` of one package from that of another.
fn shown(name: &str, file: Option<&str>) -> String {
    let Some(file) = file else { return format!("{name} (?)") };
    let start = file.rmatch_indices('/').nth(1).map_or(0, |(at, _)| at + 1);
    format!("{name} ({})", &file[start..])
}

impl Functions {
    /// It must be called before each stack, so that no stack spans volumes.
    pub fn make_room(
        &mut self,
        machine: &mut Machine,
        runtime: &dyn Runtime,
        next_volume: &mut Volume,
    ) {
        if self.dso.is_some() && self.bytes <= MAX_VOLUME_BYTES {
            return;
        }
        // The full volume stays, for the samples that are still on their way to an output.
        if let Some(older) = self.previous_volume {
            machine.forget_volume(older);
        }
        let previous_volume = self.dso.map(|_| self.volume);
        let volume = std::mem::replace(next_volume, next_volume.wrapping_add(1));
        let dso = Some(machine.open_volume(volume, runtime));
        *self = Self { volume, previous_volume, dso, ..Self::default() };
        self.state(machine, 0..0, Fact::Archived);
        let name = format!("[missing {} frames]", runtime.name());
        self.state(machine, offsets_of(MISSING), Fact::Symbol { name: name.as_bytes() });
    }

    fn state(&mut self, machine: &mut Machine, range: std::ops::Range<u64>, fact: Fact) {
        self.bytes += self.dso.map_or(0, |dso| machine.symbols.state_fact(dso, range, fact));
    }

    pub fn missing(&self) -> u64 {
        addresses_of(self.volume).start + offsets_of(MISSING).start
    }

    /// `None` if the function's name could not be read.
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

    fn add_line(
        &mut self,
        machine: &mut Machine,
        code: &dyn Code,
        instruction: u64,
    ) -> Option<u64> {
        let (name, path) = (code.name()?, code.file());
        let file = path.map_or(0, |path| self.file_number(machine, path));
        let next = MISSING + 1 + self.numbers.len() as u32;
        let number = *self.numbers.entry((name.into(), file)).or_insert(next);
        let offsets = offsets_of(number);
        if number == next {
            let name = shown(name, path);
            self.bytes += name.len();
            self.state(machine, offsets.clone(), Fact::Symbol { name: name.as_bytes() });
        }
        let fits = |&line: &u32| offsets.contains(&(offsets.start + u64::from(line)));
        let Some(line) = code.line_at(instruction).filter(fits) else { return Some(offsets.start) };
        let offset = offsets.start + u64::from(line);
        if self.lines.insert(offset) {
            self.state(machine, offset..offset + 1, Fact::Line { file, line });
        }
        Some(offset)
    }

    fn file_number(&mut self, machine: &mut Machine, path: &str) -> TextNumber {
        let next = self.files.len() as TextNumber + 1;
        let number = *self.files.entry(path.into()).or_insert(next);
        if number == next {
            self.state(machine, 0..0, Fact::Text { number, text: path.as_bytes() });
        }
        number
    }
}

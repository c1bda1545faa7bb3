//! What `recorder archive` adds to the names: lines, inlined functions, code and source text.

use std::collections::BTreeSet;
use std::ops::Range;

use foldhash::{HashMap, HashSet};

use super::binary::one_byte;
use crate::format::names::{Items, MAX_PAYLOAD_BYTES, Property, TextNumber};
use crate::symbols::disassemble::Disassembler;
use crate::symbols::{DsoId, Origin, Place, SourceFiles, SourceLine, SymbolId, Symbols};
use crate::text::{first_few, printable};

/// The most code that is embedded for one function.
const MAX_CODE_BYTES: usize = 64 << 20;
/// The most missing binaries that are remembered for the warning.
const MAX_MISSING: usize = 1024;

/// What the archives of all binaries share.
pub struct Archiver {
    sources: SourceFiles,
    /// The names of the binaries that were not found on this machine.
    missing: BTreeSet<String>,
}

impl Default for Archiver {
    fn default() -> Self {
        Self { sources: SourceFiles::for_sharing(), missing: BTreeSet::new() }
    }
}

impl Archiver {
    /// Remembers a missing binary for the warning. Only files count: the kernel's code is seldom
    /// available, so its absence is not worth a warning.
    pub fn note_missing(&mut self, symbols: &Symbols, dso: DsoId) {
        let dso = symbols.dso(dso);
        if matches!(dso.description.origin, Origin::File { .. }) && self.missing.len() < MAX_MISSING
        {
            self.missing.insert(printable(&dso.short_name).into());
        }
    }

    pub fn warnings(&self) -> Vec<String> {
        let mut warnings = Vec::new();
        if !self.missing.is_empty() {
            warnings.push(format!(
                "the archive has no lines or code of {}, since the recorded builds are not here; \
                 run it where they are, or pass --symfs or --debuginfod",
                first_few(&self.missing)
            ));
        }
        if !self.sources.withheld.is_empty() {
            warnings.push(format!(
                "the archive has no source text of {}, since root takes only what everyone, or the \
                 user who ran sudo, can read; run it as or with sudo from their owner, or open \
                 them and their folders to others with chmod o+rX",
                first_few(&self.sources.withheld)
            ));
        }
        warnings
    }
}

/// What has been archived of one binary, so that nothing is written twice.
#[derive(Default)]
pub struct Archive {
    texts: HashMap<Vec<u8>, TextNumber>,
    places: HashSet<u64>,
    functions: HashSet<SymbolId>,
    /// The file and number of each source line whose text has been looked up.
    sources: HashSet<(TextNumber, u32)>,
}

impl Archive {
    /// Returns the number by which items refer to `text`, and embeds the text if it is new.
    fn text_number(&mut self, text: &[u8], items: &mut Items) -> TextNumber {
        if let Some(&known) = self.texts.get(text) {
            return known;
        }
        let number = self.texts.len() as TextNumber + 1;
        self.texts.insert(text.into(), number);
        items.add(0..0, &Property::Text { number, text });
        number
    }

    /// Returns the text number of a line's file, and the line number. Both are 0 for `None`.
    fn file_and_line(&mut self, line: Option<&SourceLine>, items: &mut Items) -> (TextNumber, u32) {
        line.map_or((0, 0), |line| (self.text_number(line.file.as_bytes(), items), line.line))
    }

    /// Embeds the source line and the inlined functions at a place.
    pub fn add_place(&mut self, symbols: &Symbols, place: Place, items: &mut Items) {
        if !self.places.insert(place.offset) {
            return;
        }
        if let (file @ 1.., line) = self.file_and_line(symbols.line_at(place).as_ref(), items) {
            items.add(one_byte(place.offset), &Property::Line { file, line });
        }
        let scopes = Vec::from_iter(symbols.raw_scopes_at(place).iter().map(|scope| {
            let name = scope.function.as_ref().map_or(0, |name| self.text_number(name, items));
            let (file, line) = self.file_and_line(scope.line.as_ref(), items);
            [name, file, line].map(u32::to_le_bytes)
        }));
        if !scopes.is_empty() {
            items.add(one_byte(place.offset), &Property::InlineFrames(&scopes));
        }
    }

    /// Embeds all that `annotate` shows of a function. Returns the offsets outside the function
    /// that it jumps to.
    pub fn add_code(
        &mut self,
        symbols: &Symbols,
        function: SymbolId,
        archiver: &mut Archiver,
        items: &mut Items,
    ) -> BTreeSet<u64> {
        let range = function.range();
        let mut targets = BTreeSet::new();
        if !self.functions.insert(function) {
            return targets;
        }
        let Some(code) = symbols.code_of(function) else { return targets };
        let address = code.address;
        let machine = code.machine;
        let bytes = &code.bytes()[..code.bytes().len().min(MAX_CODE_BYTES)];
        for (index, bytes) in bytes.chunks(MAX_PAYLOAD_BYTES).enumerate() {
            let skipped = (index * MAX_PAYLOAD_BYTES) as u32;
            items.add(range.clone(), &Property::MachineCode { address, machine, skipped, bytes });
        }
        let Some(mut disassembler) = Disassembler::new(machine) else { return targets };
        let mut done = 0;
        // Runs of consecutive instructions that have the same source line.
        let mut runs = Vec::<(Range<u64>, Option<SourceLine>)>::new();
        while done < bytes.len() {
            let instruction =
                disassembler.decode(&bytes[done..], address.wrapping_add(done as u64));
            let target =
                instruction.target.map(|it| it.wrapping_sub(address).wrapping_add(range.start));
            if let Some(target) = target
                && !range.contains(&target)
            {
                targets.insert(target);
            }
            let offset = range.start.wrapping_add(done as u64);
            let end = offset.wrapping_add(instruction.len as u64);
            match (runs.last_mut(), symbols.line_at(Place { dso: function.dso, offset })) {
                (Some((run, last)), line) if *last == line => run.end = end,
                (_, line) => runs.push((offset..end, line)),
            }
            done += instruction.len;
        }
        for (run, source) in runs.into_iter().filter_map(|(run, line)| Some((run, line?))) {
            let (file, line) = self.file_and_line(Some(&source), items);
            items.add(run, &Property::Line { file, line });
            if self.sources.insert((file, line))
                && let text @ [_, ..] = archiver.sources.text(symbols, function.dso, &source)
            {
                items.add(0..0, &Property::Source { file, line, text });
            }
        }
        targets
    }
}
